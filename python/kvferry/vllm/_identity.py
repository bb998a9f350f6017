"""What a cache's values depend on: the model, which peers compare when they meet, and each request's input."""

import hashlib
import json
import secrets
from collections.abc import Iterable

import torch

from kvferry._identity import model_identity
from kvferry.errors import Error
from kvferry.vllm import _vllm
from kvferry.vllm._facts import Adapter, Checkpoint
from kvferry.vllm._vllm import logger

# In the order in which vLLM prefers the formats.
_SAMPLES = ("weights (consolidated)", "weights", "weights (pytorch)")


def identify(checkpoint: Checkpoint) -> dict[str, str]:
    """Always has an entry "weights", so that no two engines leave them uncompared."""
    entries = model_identity(None if checkpoint.dummy else checkpoint.folder, config=checkpoint.config)
    samples = [entries.pop(name) for name in _SAMPLES if name in entries]
    if checkpoint.dummy:
        entries["weights"] = "dummy"
    else:
        entries["weights"] = samples[0] if samples else f"not sampled, from a source named {digest(checkpoint.source)}"
    return entries | checkpoint.settings


def digest(*values: object) -> str:
    """Of a fixed length, whatever a client sends."""
    return hashlib.sha256(json.dumps(values).encode()).hexdigest()


def digest_tensors(tensors: Iterable[torch.Tensor]) -> list[str]:
    return [hashlib.sha256(tensor.contiguous().view(torch.uint8).numpy()).hexdigest() for tensor in tensors]


class LiveModel:
    """What may change while the engine runs. It is part of each request's input key."""

    def __init__(self) -> None:
        self.weights = ""  # Empty for those that the engine started with.
        self._adapters: dict[Adapter, str] = {}

    def weights_changed(self) -> None:
        if not self.weights.startswith("unnamed"):
            logger.info("The weights have changed. kvferry moves caches again once both sides name the same version.")
        self.weights = f"unnamed {secrets.token_hex(16)}"

    def weights_named(self, version: str) -> None:
        self.weights = f"version {version}"

    def adapter_loaded(self, adapter: Adapter) -> None:
        self._adapters.pop(adapter, None)
        self.adapter(adapter)

    def adapter(self, adapter: Adapter) -> str:
        """A digest of its files as they were when it was loaded."""
        if adapter not in self._adapters:
            self._adapters[adapter] = _identify_adapter(adapter)
        return self._adapters[adapter]


def _identify_adapter(adapter: Adapter) -> str:
    try:
        entries = model_identity(_vllm.adapter_folder(adapter))
    except (Error, OSError, ValueError):
        entries = {}
    if any("weights" in name and "quantisation" not in name for name in entries):
        return digest(sorted(entries.items()))
    logger.warning("kvferry cannot read the adapter %r, so both sides must load it from one path", adapter.name)
    return digest(adapter.name, adapter.path)
