"""What a cache's values depend on: the model, which peers compare when they meet, and each request's input."""

import hashlib
import json
import logging
import secrets
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch

from kvferry._identity import model_identity
from kvferry._model_spec import LOADED_WEIGHTS, engine_entries
from kvferry.errors import Error

# In the order in which vLLM prefers the formats.
_SAMPLES = ("weights (consolidated)", "weights", "weights (pytorch)")


@dataclass(frozen=True)
class Checkpoint:
    kind: str  # Such as "llama".
    source: str  # The path, URL, or repository and commit.
    folder: Path | None
    config: dict[str, Any]  # After overrides.
    dummy: bool
    settings: dict[str, str]  # The engine's own that change the cache's values.


@dataclass(frozen=True)
class Adapter:
    """A LoRA adapter."""

    number: int
    name: str
    path: str


def identify(checkpoint: Checkpoint, engine: str) -> dict[str, str]:
    """Always has an entry "weights", so that no two engines leave them uncompared."""
    entries = model_identity(None if checkpoint.dummy else checkpoint.folder, config=checkpoint.config)
    samples = [entries.pop(name) for name in _SAMPLES if name in entries]
    if checkpoint.dummy:
        entries["weights"] = "dummy"
    else:
        entries["weights"] = samples[0] if samples else f"not sampled, from a source named {digest(checkpoint.source)}"
    # transformers samples the weights in memory and has no "weights". Against it, only a revision can vouch for them.
    entries[LOADED_WEIGHTS] = "not sampled by a serving engine"
    return entries | engine_entries(engine, checkpoint.kind) | checkpoint.settings


def digest(*values: object) -> str:
    """Of a fixed length, whatever a client sends."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def digest_if_any(*values: object) -> str:
    """Empty for a plain request, as the salt and the input key of the library's other callers are."""
    return digest(*values) if any(values) else ""


def digest_tensors(tensors: Iterable[torch.Tensor]) -> list[str]:
    return [hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy()).hexdigest() for tensor in tensors]


class LiveModel:
    """What may change while the engine runs. It is part of each request's input key."""

    def __init__(self, logger: logging.Logger, adapter_folder: Callable[[Adapter], Path]) -> None:
        self._logger, self._adapter_folder = logger, adapter_folder
        self.weights = ""  # Empty for those that the engine started with.
        self._adapters: dict[Adapter, str] = {}

    def weights_changed(self) -> None:
        if not self.weights.startswith("unnamed"):
            self._logger.info(
                "The weights have changed. kvferry moves caches again once both sides name the same version."
            )
        self.weights = f"unnamed {secrets.token_hex(16)}"

    def weights_named(self, version: str) -> None:
        self.weights = f"version {version}"

    def adapter_loaded(self, adapter: Adapter) -> None:
        self._adapters.pop(adapter, None)
        self.adapter(adapter)

    def adapter(self, adapter: Adapter) -> str:
        """A digest of its files as they were when it was loaded."""
        if adapter not in self._adapters:
            self._adapters[adapter] = self._identify(adapter)
        return self._adapters[adapter]

    def _identify(self, adapter: Adapter) -> str:
        try:
            entries = model_identity(self._adapter_folder(adapter))
        except (Error, OSError, ValueError):
            entries = {}
        if any("weights" in name and "quantisation" not in name for name in entries):
            return digest(sorted(entries.items()))
        self._logger.warning(
            "kvferry cannot read the adapter %r, so both sides must load it from one path", adapter.name
        )
        return digest(adapter.name, adapter.path)
