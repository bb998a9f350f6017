"""A worker's offers of prompts that are still running, from their first chunk until their request ends."""

import dataclasses
from dataclasses import dataclass, field

import torch

from kvferry._core import Outcome, Ticket
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import Error, InternalError
from kvferry.vllm._layout import WorkerCache
from kvferry.vllm._messages import Chunk, Job
from kvferry.vllm._vllm import logger


@dataclass
class _Stream:
    job: Job
    offer: Transfer
    tables: list[list[int]]  # What the offer has so far.


@dataclass
class StreamedOffers:
    transceiver: Transceiver
    cache: WorkerCache
    _streams: dict[str, _Stream] = field(default_factory=dict)  # By request.

    def __contains__(self, request_id: str) -> bool:
        return request_id in self._streams

    def add(self, chunk: Chunk, after: torch.cuda.Event | None) -> None:
        if job := chunk.opening:
            try:
                blocks = self.cache.blocks(dataclasses.replace(job, tables=[[] for _ in job.tables]))
                transfer_id = Ticket.parse(job.claim.ticket).id
                offer = self.transceiver.offer(transfer_id, blocks, after=after, streaming=True, tag=job.tag)
                self._streams[job.request_id] = _Stream(job, offer, [[] for _ in blocks.tables])
            except Error as error:
                logger.warning("The cache of request %r moves only at its end, since %s", job.request_id, error)
        if stream := self._streams.get(chunk.request_id):
            # A later chunk writes the rest of a block, and some blocks move only whole.
            tokens = min(chunk.tokens - chunk.tokens % size for size in self.cache.block_tokens)
            self._mark(stream, chunk.tables, tokens, after)

    def complete(self, job: Job, after: torch.cuda.Event | None) -> Outcome | None:
        """The outcome, if the offer has ended already. Otherwise it will come from the transceiver's poll()."""
        stream = self._streams.pop(job.request_id)
        if job.input_key == stream.job.input_key:
            self._mark(stream, job.tables, job.tokens, after)
        else:
            # The weights or the adapter changed between two chunks.
            stream.offer.cancel()
        return stream.offer.wait(0)

    def withdraw(self, request_id: str) -> Outcome | None:
        """Waits until nothing reads the blocks, which this step may reuse. That does not depend on the peer."""
        stream = self._streams.pop(request_id, None)
        if stream is None:
            return None
        stream.offer.cancel()
        return stream.offer.wait()

    def _mark(self, stream: _Stream, tables: list[list[int]], tokens: int, after: torch.cuda.Event | None) -> None:
        own = self.cache.blocks(dataclasses.replace(stream.job, tables=tables)).tables
        grown = [table.ids[: -(-tokens // size)] for table, size in zip(own, self.cache.block_tokens, strict=True)]
        pairs = list(zip(stream.tables, grown, strict=True))
        try:
            if any(new[: len(old)] != old for old, new in pairs):
                raise InternalError("vLLM has moved its blocks")
            stream.offer.mark_ready(tokens=tokens, after=after, blocks=[new[len(old) :] for old, new in pairs])
            stream.tables = grown
        except Error as error:
            logger.warning("kvferry cannot go on with request %r, since %s", stream.job.request_id, error)
            stream.offer.cancel()
