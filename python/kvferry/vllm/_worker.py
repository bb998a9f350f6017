"""The half of the connector that lives in each of vLLM's workers, and owns that rank's transceiver."""

from collections.abc import Callable
from typing import Any

import torch
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorTransferResults
from vllm.logger import init_logger
from vllm.v1.kv_cache_interface import KVCacheConfig

from kvferry._core import Outcome, Ticket
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import CancelledError, DeviceFaultError, Error
from kvferry.vllm._layout import WorkerCache
from kvferry.vllm._messages import Job, Step
from kvferry.vllm._stats import KvferryStats

logger = init_logger("vllm.kvferry")


class WorkerSide:
    def __init__(self, config: VllmConfig, cache_config: KVCacheConfig, tensors: dict[str, torch.Tensor]) -> None:
        self._cache = WorkerCache(config, cache_config, tensors)
        self.transceiver = Transceiver(self._cache.layout, **_options(config, self._cache.layout.rank))
        self._offers: dict[str, Job] = {}  # By transfer id.
        self._fetches: dict[str, tuple[Job, Transfer]] = {}
        self._results = KVConnectorTransferResults()
        self._stats = KvferryStats()
        self._routes_logged: set[tuple[str, str]] = set()

    def start_offers(self, step: Step) -> None:
        for job in step.offers:
            transfer_id = Ticket.parse(job.ticket).id
            try:
                self.transceiver.offer(transfer_id, self._cache.blocks(job))
                self._offers[transfer_id] = job
            except Error as error:
                self._offer_ended(job, error)

    def start_fetches(self, step: Step) -> None:
        for job in step.fetches:
            self._start_fetch(job)
        if step.cancels:
            for job, transfer in self._fetches.values():
                if job.request_id in step.cancels:
                    transfer.cancel()
        for ticket in step.renewals:
            _tell(self.transceiver.renew, ticket)
        for ticket in step.releases:
            _tell(self.transceiver.release, ticket)

    def take_results(self) -> KVConnectorTransferResults:
        for outcome in self.transceiver.poll():
            if isinstance(error := outcome.error, DeviceFaultError):
                # The blocks can never be given back, so the engine has to stop.
                raise error
            if outcome.kind == "offer":
                self._offer_ended(self._offers.pop(outcome.id), error)
            else:
                self._fetch_ended(self._fetches.pop(outcome.id)[0], error)
            if error is None:
                self._record(outcome)
        results, self._results = self._results, KVConnectorTransferResults()
        return results

    def take_stats(self) -> KvferryStats | None:
        if self._stats.is_empty():
            return None
        stats, self._stats = self._stats, KvferryStats()
        return stats

    def _start_fetch(self, job: Job) -> None:
        ticket = Ticket.parse(job.ticket)
        if ticket.id in self._fetches:
            self._fetch_ended(job, CancelledError("an aborted request is still fetching the same ticket"))
            return
        try:
            transfer = self.transceiver.fetch(ticket, self._cache.blocks(job), skip_tokens=job.skip_tokens)
            self._fetches[ticket.id] = job, transfer
        except Error as error:
            self._fetch_ended(job, error)

    def _offer_ended(self, job: Job, error: Error | None) -> None:
        self._results.finished_sending.add(job.request_id)
        if error is not None:
            self._failed("offer", job, error)

    def _fetch_ended(self, job: Job, error: Error | None) -> None:
        self._results.finished_recving.add(job.request_id)
        if error is not None:
            self._results.failed_recving.add(job.request_id)
            self._failed("fetch", job, error)
            # vLLM never tries a ticket twice, so the context side can have its blocks back now.
            _tell(self.transceiver.release, job.ticket)

    def _failed(self, kind: str, job: Job, error: Error) -> None:
        self._stats.record_failure(kind, error.code)
        log = logger.debug if isinstance(error, CancelledError) else logger.warning
        log("The kvferry %s of request %s failed (%s): %s", kind, job.request_id, error.code, error)

    def _record(self, outcome: Outcome) -> None:
        self._stats.record(outcome)
        route = outcome.route
        if outcome.kind == "fetch" and (route.path, route.link) not in self._routes_logged:
            self._routes_logged.add((route.path, route.link))
            logger.info("kvferry fetches over the %s path, link %s. %s", route.path, route.link, route.reason)


def _tell(send: Callable[[str], None], ticket: str) -> None:
    """Renews or releases. A ticket that does not fit this model is a client's mistake, and must not stop the engine."""
    try:
        send(ticket)
    except Error as error:
        logger.debug("Ignoring a kvferry ticket: %s", error)


def _options(config: VllmConfig, rank: int) -> Any:
    options = dict(config.kv_transfer_config.kv_connector_extra_config)
    options.pop("revision", None)
    parallel = config.parallel_config
    offset = parallel.data_parallel_index * parallel.world_size + rank
    for name in ("listen", "advertise"):
        host, _, port = str(options.get(name, "")).rpartition(":")
        # A bare IPv6 address has colons too.
        if port.isdigit() and int(port) != 0 and (":" not in host or host.endswith("]")):
            options[name] = f"{host}:{int(port) + offset}"
    return options
