"""The half of the connector that lives in each of vLLM's workers, and owns that rank's transceiver."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch

from kvferry import _core
from kvferry._core import Outcome, Ticket
from kvferry._options import fixed_ports
from kvferry._serving.faults import Faults
from kvferry._serving.identity import identify
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import CancelledError, DeviceFaultError, Error, MismatchError
from kvferry.vllm import _vllm_cache, _vllm_model
from kvferry.vllm._facts import Engine
from kvferry.vllm._gates import Gates
from kvferry.vllm._held_offers import HeldOffers
from kvferry.vllm._layout import WorkerCache, zero
from kvferry.vllm._messages import Claim, Handshake, Job, Step
from kvferry.vllm._settings import transceiver_options
from kvferry.vllm._stats import KvferryStats
from kvferry.vllm._streamed_offers import StreamedOffers
from kvferry.vllm._vllm import KVCacheConfig, KVConnectorTransferResults, VllmConfig, logger

# An idle engine sleeps for a millisecond between its looks, and takes two steps to act on what it finds.
_IDLE_WAIT_SECONDS = 0.004

_REQUEST_ADVICE = (
    ". Both sides need the same tokenizer and chat template, the same LoRA adapter's files, for images and sounds the "
    "same model path, and after a live update the same weight version"
)


@dataclass
class _Endpoint:
    cache: WorkerCache
    transceiver: Transceiver


class WorkerSide:
    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> None:
        self._engine = engine = _vllm_cache.read_engine(config, cache_config)
        layers = list(_vllm_cache.read_layers(config, cache_config, engine.groups, tensors))
        stages = _vllm_cache.stage_layers(config, cache_config)
        self._draft_layers = [layer for layer in layers if layer.drafts]
        checkpoint = _vllm_model.read_checkpoint(config)
        identity = identify(checkpoint, "vLLM")
        drafter = identify(_vllm_model.read_checkpoint(config, drafter=True), "vLLM") if self._draft_layers else {}
        drafter = {f"drafter's {name}": value for name, value in drafter.items()}

        others = _vllm_cache.other_stages_layers(config, cache_config, engine.groups, layers)
        cache = WorkerCache(engine, layers + others, stages, checkpoint.kind, identity | drafter)
        self._own = self._undrafted = _Endpoint(cache, Transceiver(cache.layout, **_options(engine)))
        self._endpoints = [self._own]
        if self._draft_layers and engine.consumer:
            # For context engines that have no drafter. Tickets for later turns name its port, so any will do.
            layers = [layer for layer in layers if not layer.drafts]
            cache = WorkerCache(engine, layers, stages, checkpoint.kind, identity)
            self._undrafted = _Endpoint(cache, Transceiver(cache.layout, **_options(engine, any_port=True)))
            self._endpoints.append(self._undrafted)

        self._gates = Gates(layers[0].pieces[0].view.device)
        self._held = HeldOffers(self._undrafted.transceiver, self._undrafted.cache, self._gates)
        self._streamed = StreamedOffers(self._own.transceiver, self._own.cache)
        self._offers: dict[str, Job] = {}  # By tag.
        self._fetches: dict[str, tuple[Job, Transfer]] = {}
        self._wait_until = 0.0
        self._results = KVConnectorTransferResults()
        self._stats = KvferryStats()
        self._faults = Faults(logger)
        self._routes_logged: set[tuple[str, str]] = set()
        own = self._own.transceiver.descriptor
        logger.info(
            "kvferry rank %d of %s is at %s: %s", own.rank, own.topology, own.address, self._own.cache.describe()
        )

    def handshake(self) -> Handshake:
        own, undrafted = (str(endpoint.transceiver.descriptor) for endpoint in (self._own, self._undrafted))
        return Handshake(own, bool(self._draft_layers), undrafted)

    def begin_step(self, step: Step) -> None:
        """Comes after vLLM has queued the zeroing of new blocks, and before the forward pass."""
        for request_id in step.withdrawals:
            if (outcome := self._streamed.withdraw(request_id)) and isinstance(outcome.error, DeviceFaultError):
                raise outcome.error
        for job in step.offers:
            self._start_offer(job)
        for hold in step.holds:
            if not self._held.start(hold):
                self._results.finished_sending.add(hold.request_id)
        for request_id in step.drops:
            self._held.drop(request_id)
        for job in step.fetches:
            self._start_fetch(job, step)
        for refusal in step.refusals:
            self._load_failed(refusal.request_id, refusal.code)
            self._faults.add_unsealed(refusal.peer, refusal.code, refusal.message)
        if step.cancels:
            for job, transfer in self._fetches.values():
                if job.request_id in step.cancels:
                    transfer.cancel()
        for claim in step.renewals:
            _tell(self._endpoint(claim).transceiver.renew, claim)
        for claim in step.releases:
            _tell(self._endpoint(claim).transceiver.release, claim)
        if step.fetches and step.idle:
            self._wait_until = time.monotonic() + _IDLE_WAIT_SECONDS

    def end_step(self, step: Step) -> None:
        """Comes after the forward passes of the model and its drafter are queued."""
        self._gates.note_written(step.writers)
        for chunk in step.chunks:
            self._streamed.add(chunk, self._gates.after_writing(chunk.request_id))

    def take_results(self, finished_requests: set[str]) -> KVConnectorTransferResults:
        self._gates.forget(finished_requests)
        for endpoint in reversed(self._endpoints):
            waiting = self._fetches and not self._results.finished_recving
            for outcome in endpoint.transceiver.poll(max(0, self._wait_until - time.monotonic()) if waiting else 0):
                self._ended(outcome)
        self._wait_until = 0
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_stats(self) -> KvferryStats | None:
        for code, in_force in self._faults.take_changes().items():
            self._stats.record_fault(self._engine.rank, code, in_force)
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, KvferryStats()
        return stats

    def close(self) -> None:
        for endpoint in self._endpoints:
            endpoint.transceiver.close()

    def _endpoint(self, claim: Claim) -> _Endpoint:
        return self._own if claim.drafter else self._undrafted

    def _start_offer(self, job: Job) -> None:
        after = self._gates.after_writing(job.request_id)
        if job.request_id in self._streamed:
            self._offers[job.tag] = job
            if outcome := self._streamed.complete(job, after):
                self._ended(outcome)
            return
        try:
            transfer_id = Ticket.parse(job.claim.ticket).id
            self._own.transceiver.offer(transfer_id, self._own.cache.blocks(job), after=after, tag=job.tag)
            self._offers[job.tag] = job
        except Error as error:
            self._offer_ended(job, error)

    def _start_fetch(self, job: Job, step: Step) -> None:
        ticket, endpoint = Ticket.parse(job.claim.ticket), self._endpoint(job.claim)
        if ticket.id in self._fetches:
            self._fetch_ended(job, CancelledError("an aborted request is still fetching the same ticket"))
            return
        if endpoint is not self._own:
            # The drafter then guesses from an empty prompt, and not from another request's.
            for layer in self._draft_layers:
                zero(layer, job)
        # A consumer's scheduler hands out no block that a step in flight still writes.
        after = self._gates.open if self._engine.consumer and not step.zeroes_blocks else self._gates.now()
        try:
            blocks = endpoint.cache.blocks(job)
            transfer = endpoint.transceiver.fetch(
                ticket, blocks, skip_tokens=job.skip_tokens, after=after, timeout=job.timeout
            )
            self._fetches[ticket.id] = job, transfer
        except Error as error:
            self._fetch_ended(job, error)

    def _ended(self, outcome: Outcome) -> None:
        error = outcome.error
        if isinstance(error, DeviceFaultError):
            # The blocks can never be given back, so the engine has to stop.
            raise error
        if outcome.kind == "offer" and outcome.id in self._held:
            # It is no failure that a conversation has no next turn.
            self._results.finished_sending |= self._held.ended(outcome.id)
        elif outcome.kind == "offer":
            if outcome.tag not in self._offers:
                # Its prompt is still running, and vLLM must hear of the offer's end only after the request's.
                return
            self._offer_ended(self._offers.pop(outcome.tag), error)
        else:
            if error is None and not outcome.vouched:
                # vLLM would cache the blocks as a prefix of these tokens.
                error = MismatchError("the sender did not vouch for the tokens: upgrade kvferry on the context side")
            self._fetch_ended(self._fetches.pop(outcome.id)[0], error)
        if error is None:
            self._record(outcome)

    def _offer_ended(self, job: Job, error: Error | None) -> None:
        self._results.finished_sending.add(job.request_id)
        if error is not None:
            self._stats.record_failure("offer", error.code)
            _log_failure("offer", job.request_id, error.code, str(error))

    def _fetch_ended(self, job: Job, error: Error | None) -> None:
        peer = Ticket.parse(job.claim.ticket).ranks[0].address
        if error is None:
            self._results.finished_recving.add(job.request_id)
            self._faults.succeeded(peer)
            return
        advice = _REQUEST_ADVICE if "differs from its offer" in str(error) else ""
        if job.claim.drafter and not self._draft_layers:
            advice = ". Only the context side has a drafter: give both the same --speculative-config, or it none"
        self._load_failed(job.request_id, error.code)
        if _core.remedy_for(error.code) == "reconfigure":
            self._faults.add(peer, error.code, f"{error}{advice}")
        else:
            _log_failure("fetch", job.request_id, error.code, f"{error}{advice}")
        # vLLM never tries a ticket twice, so the context side can have its blocks back now.
        _tell(self._endpoint(job.claim).transceiver.release, job.claim)

    def _load_failed(self, request_id: str, code: str) -> None:
        self._results.finished_recving.add(request_id)
        self._results.failed_recving.add(request_id)
        self._stats.record_failure("fetch", code)

    def _record(self, outcome: Outcome) -> None:
        route = outcome.route
        # A released offer ends well, but it is no transfer.
        if outcome.kind == "fetch" or outcome.bytes:
            self._stats.record(outcome)
        if outcome.kind == "fetch" and (route.path, route.link) not in self._routes_logged:
            self._routes_logged.add((route.path, route.link))
            why = f" Nothing faster applies here, since {route.reason}." if route.reason else ""
            logger.info("kvferry is working, and fetches over %s on the %s path.%s", route.link, route.path, why)


def _log_failure(kind: str, request_id: str, code: str, message: str) -> None:
    log = logger.debug if code == CancelledError.code else logger.warning
    log("The kvferry %s of request %r failed (%s): %s", kind, request_id, code, message)


def _tell(send: Callable[[str], None], claim: Claim) -> None:
    """Renews or releases. A ticket that does not fit this model is a client's mistake, and must not stop the engine."""
    try:
        send(claim.ticket)
    except Error as error:
        logger.debug("Ignoring a kvferry ticket: %s", error)


def _options(engine: Engine, *, any_port: bool = False) -> Any:
    options = transceiver_options(engine.options)
    for name, host, port in fixed_ports(options):
        options[name] = f"{host}:{0 if any_port else port + engine.port_offset}"
        if any_port and name == "advertise":
            options[name] = host.strip("[]")
    return options
