"""Writes and checks a rank's pool from block tables alone, with neither kvferry's plans nor the peers' lists."""

from collections.abc import Sequence

import numpy

from .cases import Array, Rank, Request, Workload
from .memory import Memory

POISON = 0xA5
# Multiplying by an odd number permutes the 64-bit words, so no two words of the context side are equal.
_SPREAD = numpy.uint64(0x9E3779B97F4A7C15)


class Reference:
    """Each word is a function of its region, context-side block, head in the model, token and offset."""

    def __init__(self, workload: Workload, rank: Rank, memory: Memory, regions: Sequence[int]) -> None:
        self._memory = memory
        self._regions = regions
        self._region_bytes = workload.region_bytes(rank)
        self._blocks = workload.pool_blocks
        head_words = workload.case.head_bytes // 8
        self._block_words = numpy.uint64(workload.case.heads * head_words)
        self._own_words = numpy.arange(rank.heads.start * head_words, rank.heads.stop * head_words, dtype=numpy.uint64)

    def write_source(self) -> None:
        blocks = numpy.arange(self._blocks)
        words, step = self._first_region(Request(blocks, blocks))
        for address in self._regions:
            self._memory.write(address, words)
            words += step
        self._memory.synchronize()

    def poison(self) -> None:
        for address in self._regions:
            self._memory.fill(address, self._region_bytes, POISON)
        self._memory.synchronize()

    def count_wrong_bytes(self, request: Request) -> int:
        """Over the whole pool: blocks outside the request must still be poison."""
        words, step = self._first_region(request)
        wrong = 0
        for address in self._regions:
            found = self._memory.read(address, self._region_bytes)
            if not numpy.array_equal(found, words.ravel()):
                wrong += int(numpy.count_nonzero(found.view(numpy.uint8) != words.ravel().view(numpy.uint8)))
            words += step
        return wrong

    def _first_region(self, request: Request) -> tuple[Array, Array]:
        """Its words by block, and what each block's words gain from one region to the next."""
        words = numpy.full((self._blocks, self._own_words.nbytes), POISON, numpy.uint8).view(numpy.uint64)
        firsts = request.source.astype(numpy.uint64)[:, None] * self._block_words
        words[request.destination] = (firsts + self._own_words + numpy.uint64(1)) * _SPREAD
        step = numpy.zeros((self._blocks, 1), numpy.uint64)
        step[request.destination] = self._blocks
        return words, step * self._block_words * _SPREAD
