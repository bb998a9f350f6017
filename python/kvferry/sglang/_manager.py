"""What one of SGLang's schedulers shares among its requests: the transceiver above all."""

import json
import os
import time
from types import SimpleNamespace
from typing import Any

from kvferry import _core
from kvferry._core import Blocks, Outcome
from kvferry._options import fixed_ports
from kvferry._serving.handover import Seals
from kvferry._serving.identity import LiveModel, digest_if_any, digest_tensors, identify
from kvferry._transceiver import Transceiver, Transfer
from kvferry.errors import DeviceFaultError, InvalidArgumentError, UnsupportedError
from kvferry.sglang import _bootstrap, _sglang
from kvferry.sglang._facts import Prompt
from kvferry.sglang._layout import SchedulerCache
from kvferry.sglang._leases import Leases
from kvferry.sglang._payload import FirstTokens
from kvferry.sglang._report import Report
from kvferry.sglang._sglang import BaseKVManager, logger
from kvferry.sglang._stages import Stages

_VARIABLE = "KVFERRY_SGLANG_OPTIONS"
_DEFAULT_MAX_LEASE_SECONDS = 600
_DEFAULT_LEASE_SECONDS = 30.0

# A look at the offers takes longer the more there are. The scheduler waits this many times as long for the next.
_PAUSE_BETWEEN_LOOKS = 10


class _EveryServer:
    """Has SGLang start each receiver at once. It then finds its context server and group by itself."""

    def get(self, address: str) -> object:
        return SimpleNamespace(dp_size=1)


class Manager(BaseKVManager):
    # What SGLang's queues read of any manager.
    deferred_bootstrap = None
    prefill_info_table = _EveryServer()

    def __init__(self, args: Any, disaggregation_mode: Any, server_args: Any, is_mla_backend: bool = False) -> None:
        self.kv_args = args
        self._is_context = disaggregation_mode.value == "prefill"

    def start(self, queue: Any) -> None:
        """Comes straight after the constructor, with the queue that made this manager."""
        _sglang.check_settings(queue)
        self.place, self.timeouts = _sglang.read_place(queue), _sglang.read_timeouts()
        options = _options(self.place.port_offset)
        checkpoint = _sglang.read_checkpoint(queue)
        pool = _sglang.read_pool(queue, self.kv_args, self.place.topology.tp)
        identity = identify(checkpoint, "SGLang")
        self.cache = SchedulerCache(pool, self.place, checkpoint.kind, options.pop("revision", ""), identity)
        # A fetch starts before its prompt has even left the context side's queue.
        options.setdefault("timeout", self.timeouts.for_data)
        options.setdefault(
            "max_lease", max(_DEFAULT_MAX_LEASE_SECONDS, self.timeouts.for_receiver + self.timeouts.for_data)
        )
        self.transceiver = Transceiver(self.cache.layout, **options)
        self.lease = _core.to_seconds(options.get("lease", _DEFAULT_LEASE_SECONDS))

        self.model = LiveModel(logger, _sglang.adapter_folder)
        self._adapters = _sglang.observe_model(queue, self.model)
        self.vocabulary = queue.scheduler.model_config.vocab_size
        self.first_tokens = FirstTokens(_sglang.first_token_buffers(queue))
        self.report = Report(self.place.port_offset, metrics=_sglang.has_metrics())
        self.seals = Seals()
        self.directory, self.leases = _bootstrap.Directory(self.seals), Leases(self.transceiver)
        self.stages: Stages | None = None
        if self._is_context and self.place.topology.pp > 1:
            is_first = self.place.rank < self.place.topology.tp
            self.stages = Stages(_sglang.stages_store(), self.transceiver, is_first=is_first)
        self._fetched: set[str] = set()
        self._next_look = 0.0
        self._fault: DeviceFaultError | None = None

        own = self.transceiver.descriptor
        logger.info("kvferry rank %d of %s is at %s: %s", own.rank, own.topology, own.address, self.cache.describe())
        if self._is_context:
            self.register_to_bootstrap()

    def register_to_bootstrap(self) -> None:
        address = _sglang.own_bootstrap_address()
        _bootstrap.register(address, self.place, self.transceiver.descriptor, self.lease, self.seals)

    def close(self) -> None:
        if self.stages:
            self.stages.close()
        self.leases.close()
        self.transceiver.close()

    def blocks(self, prompt: Prompt, tables: list[list[int]]) -> Blocks:
        """With what the two sides compare before any byte moves."""
        if prompt.adapter is not None and prompt.adapter not in self._adapters:
            raise UnsupportedError("the kvferry back end cannot identify a LoRA adapter that was loaded from tensors")
        adapter = prompt.adapter and self._adapters[prompt.adapter]
        media = digest_if_any(*prompt.media)
        key = digest_if_any(self.model.weights, adapter, media, digest_tensors(prompt.embeddings))
        salt, tokens = digest_if_any(*prompt.salt), _core.digest_tokens(prompt.tokens)
        return Blocks(len(prompt.tokens), tables, salt=salt, token_digest=tokens, input_key=key)

    def is_fetched(self, transfer_id: str) -> bool:
        """Whether a generation rank's fetch has reached the offer."""
        if transfer_id not in self._fetched and (began := time.monotonic()) >= self._next_look:
            self._fetched = {each.id for each in self.transceiver.status().transfers if each.peers}
            self._next_look = began + (time.monotonic() - began) * _PAUSE_BETWEEN_LOOKS
        return transfer_id in self._fetched

    def outcome(self, transfer: Transfer, *, wait: bool) -> Outcome | None:
        """Raises once a GPU has failed. Its blocks can never be given back, so the scheduler has to stop."""
        outcome = transfer.wait(None if wait else 0)
        if outcome is not None and isinstance(outcome.error, DeviceFaultError):
            self._fault = outcome.error
        self.check()
        return outcome

    def check(self) -> None:
        """SGLang swallows what some calls raise, so every poll raises it again."""
        if self._fault is not None:
            raise self._fault


def _options(port_offset: int) -> dict[str, Any]:
    try:
        options: dict[str, Any] = {**json.loads(os.environ.get(_VARIABLE) or "{}")}
    except (TypeError, ValueError):
        raise InvalidArgumentError(f"{_VARIABLE} must be a JSON object") from None
    if any(name.startswith("secret") for name in options):
        raise UnsupportedError(f"{_VARIABLE} takes no secret: set KVFERRY_SECRET or KVFERRY_SECRET_FILE")
    for name, host, port in fixed_ports(options):
        options[name] = f"{host}:{port + port_offset}"
    return options
