"""The identity of a transformers model as it is in memory, which can change from one request to the next."""

import hashlib
import itertools
import json
import logging
from collections.abc import Iterator
from typing import Any

import torch

from kvferry._core import CacheSpec
from kvferry._identity import model_identity
from kvferry._model_spec import LOADED_WEIGHTS, engine_entries
from kvferry.errors import MismatchError

# Loading renames, fuses and casts tensors, so this cannot be compared with the "weights" of a folder.
_WEIGHTS = LOADED_WEIGHTS

# These define that entry, which peers of other releases compare: they cannot change.
_RUNS = 32
_RUN_ELEMENTS = 32

# What the adapter adds to the caller's input key starts with this.
_MARK = "\n(model)"

_log = logging.getLogger("kvferry")


def loaded_identity(model: Any) -> dict[str, str]:
    identity = model_identity(config=model.config.to_dict()) | engine_entries("transformers", model.config.model_type)
    digest, complete = _digest_weights(model)
    if complete:
        identity[_WEIGHTS] = digest
    else:
        _log.warning("some of the model's weights are offloaded, so only a revision can tell them from a peer's")
    return identity


@torch.no_grad()  # type: ignore[untyped-decorator]
def _digest_weights(model: Any) -> tuple[str, bool]:
    """Of a sample of every tensor, and of which PEFT adapters apply. Also gives whether every tensor was in memory."""
    described: list[object] = []
    alike: dict[tuple[torch.dtype, int], list[torch.Tensor]] = {}
    complete = True
    for path, module in model.named_modules():
        if "_disable_adapters" in vars(module):
            described.append((path, _adapter_state(module)))
        for name, tensor in _saved_tensors(module):
            described.append((path, name, str(tensor.dtype), tensor.shape))
            if tensor.is_meta:
                complete = False
            else:
                sample = _sample(tensor)
                alike.setdefault((sample.dtype, sample.dim()), []).append(sample)
    hashed = hashlib.sha256(json.dumps(described, default=str).encode())
    # This runs for each request, so a GPU gathers the samples in a few launches and not in one for each tensor.
    for samples in alike.values():
        for _, together in itertools.groupby(samples, lambda sample: sample.device):
            gathered = torch.cat(list(together)).reshape(-1).view(torch.uint8)
            data = bytearray(len(gathered))
            torch.frombuffer(data, dtype=torch.uint8).copy_(gathered)
            hashed.update(data)
    return f"{hashed.hexdigest()[:32]} ({sum(map(len, alike.values()))} tensors)", complete


def _adapter_state(layer: Any) -> object:
    active = list(getattr(layer, "active_adapters", ()))
    scaling = getattr(layer, "scaling", None)
    scales = [scaling.get(name) for name in active] if isinstance(scaling, dict) else None
    return active, scales, layer._disable_adapters, getattr(layer, "merged_adapters", None)


def _saved_tensors(module: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A module's own. Other buffers are derived from the config, and some change with the length of the input."""
    for name, tensor in (*module._parameters.items(), *module._buffers.items()):
        if tensor is not None and name not in module._non_persistent_buffers_set:
            yield from _plain_tensors(name, tensor)


def _plain_tensors(name: str, tensor: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """A quantised tensor may be a wrapper of several."""
    if hasattr(tensor, "__tensor_flatten__"):
        for inner in tensor.__tensor_flatten__()[0]:
            yield from _plain_tensors(f"{name}.{inner}", getattr(tensor, inner))
    elif tensor.numel() > 0:
        yield name, tensor


def _sample(tensor: torch.Tensor) -> torch.Tensor:
    """A view of the elements in the middle of each of some equal parts, or of all those of a small tensor."""
    if tensor.element_size() == 1:
        tensor = tensor.view(torch.uint8)  # PyTorch has few operations for its narrowest types.
    part = tensor.numel() // _RUNS
    if part <= _RUN_ELEMENTS:
        return tensor.reshape(-1)
    tensor = tensor.contiguous()
    return tensor.as_strided((_RUNS, _RUN_ELEMENTS), (part, 1), tensor.storage_offset() + (part - _RUN_ELEMENTS) // 2)


class ModelKeys:
    """Extends input keys with what a spec, which is fixed at start-up, cannot say about the model.

    The weights are sampled for each request, since a write through `.data`, as in PEFT's merge, leaves no other trace.
    """

    def __init__(self, model: Any, spec: CacheSpec) -> None:
        self._model = model
        self._weights = spec.identity.get(_WEIGHTS) or _digest_weights(model)[0]
        self._settings = model_identity(config=model.config.to_dict())

    def suffix(self, tokens: int) -> str:
        """Empty for the spec's own model, so that the caller's key is what a peer without this adapter must give."""
        weights = _digest_weights(self._model)[0]
        added = ("" if weights == self._weights else f" weights {weights}") + self._rope_of(tokens)
        return _MARK + added if added else ""

    def require(self, key: str, tokens: int) -> None:
        """Raises unless a sequence's key has the suffix that it would get now."""
        _, mark, added = key.rpartition(_MARK)
        if (mark + added if mark else "") != self.suffix(tokens):
            raise MismatchError(
                "the model's weights or active adapters are not those that the request's blocks were allocated for: "
                "allocate them through the Adapter, and change the model only between requests"
            )

    def _rope_of(self, tokens: int) -> str:
        """Past some length these two kinds rotate even the first token differently, so a prefix does not carry over."""
        kind = self._settings.get("rope type")
        if kind == "dynamic" and tokens > float(self._settings.get("rope max_position_embeddings", 0)):
            return f" rope for {tokens} tokens"
        if kind == "longrope" and tokens > float(self._settings.get("rope original_max_position_embeddings", 0)):
            return " long rope"
        return ""
