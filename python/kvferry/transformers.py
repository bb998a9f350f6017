"""Sends and restores the cache of a Hugging Face transformers model.

transformers reallocates its cache at every step, so the cache is copied through a KvCacheManager's pool. That also
gives both sides prefix reuse. One request is one batch row, without padding.
"""

import contextlib
import inspect
import operator
from collections.abc import Iterator, Sized
from dataclasses import dataclass
from typing import Any

import torch
from transformers import DynamicCache, PreTrainedModel, cache_utils

from kvferry._core import CacheSpec, GroupSpec, KvCacheManager, Outcome, PartSpec, Sequence, Ticket
from kvferry._model_inputs import checked_calls, require_key_for_media, require_prompt
from kvferry._model_spec import FORMATS, group_name, type_name
from kvferry._model_state import ModelKeys, loaded_identity
from kvferry._options import Duration
from kvferry._transceiver import Transceiver, Transfer, as_ticket
from kvferry.errors import InvalidArgumentError, MismatchError, UnsupportedError

__all__ = ["Adapter", "StreamingCache", "cache_argument", "cache_spec"]


def cache_argument(model: PreTrainedModel) -> str:
    """The keyword under which this release of transformers takes a cache: "cache" or "past_key_values"."""
    inner = model.get_base_model() if hasattr(model, "get_base_model") else model  # PEFT's wrapper takes any keyword.
    return "cache" if "cache" in inspect.signature(inner.forward).parameters else "past_key_values"


def cache_spec(model: PreTrainedModel, *, revision: str = "") -> CacheSpec:
    """The spec of what the model really caches, found by running it over one token.

    Its identity holds the config's settings and a sample of the weights as they are in memory. Equal `revision`s stand
    in for that sample. Raises UnsupportedError for a cache other than full or sliding-window attention.
    """
    if model.config.is_encoder_decoder:
        raise UnsupportedError("the transformers adapter takes decoder-only models")
    cache = DynamicCache(config=model.config)
    windows = [_window(layer) for layer in cache.layers]
    with torch.no_grad():
        token = torch.zeros((1, 1), dtype=torch.long, device=model.device)
        model(token, use_cache=True, **{cache_argument(model): cache})

    alike: dict[tuple[int, tuple[tuple[str, int, int, str], ...]], list[int]] = {}
    for number, (layer, window) in enumerate(zip(cache.layers, windows, strict=True)):
        if getattr(layer, "keys", None) is not None:
            alike.setdefault((window, (_part("k", layer.keys), _part("v", layer.values))), []).append(number)
    groups = [
        GroupSpec(
            group_name("window" if window else "all", index),
            layers,
            [PartSpec(*part) for part in parts],
            retention="window" if window else "all",
            window=window,
        )
        for index, ((window, parts), layers) in enumerate(alike.items())
    ]
    identity = loaded_identity(model)
    return CacheSpec(len(cache.layers), groups, model=model.config.model_type, revision=revision, identity=identity)


def _window(layer: Any) -> int:
    """The tokens that a layer keeps, or 0 for all."""
    # Exact types, since a subclass keeps more than keys and values.
    if type(layer) is cache_utils.DynamicSlidingWindowLayer and layer.sliding_window > 1:
        return int(layer.sliding_window) - 1
    if type(layer) in (cache_utils.DynamicLayer, getattr(cache_utils, "DummyLayer", None)):
        return 0
    raise UnsupportedError(f"the transformers adapter cannot move a cache layer of type {type(layer).__name__}")


def _part(name: str, states: torch.Tensor) -> tuple[str, int, int, str]:
    if type_name(states.dtype) not in FORMATS or states.dim() != 4:
        raise UnsupportedError(f"the transformers adapter cannot move {states.dtype} states of shape {states.shape}")
    return name, states.shape[1], states.shape[3] * states.element_size(), FORMATS[type_name(states.dtype)]


def _count(tokens: Any) -> int:
    return len(tokens) if isinstance(tokens, Sized) else operator.index(tokens)


@dataclass(frozen=True)
class _PoolLayer:
    """One layer's place in the pool."""

    number: int
    group: int
    window: int
    parts: list[torch.Tensor]  # Each [blocks, tokens, heads, elements].

    def first_kept(self, tokens: int) -> int:
        return max(0, tokens - self.window) if self.window else 0


class _Pages:
    """Copies between a sequence's blocks and tensors of shape [1, heads, tokens, elements]."""

    def __init__(self, sequence: Sequence, device: torch.device) -> None:
        self._device = device
        self._tables = [torch.tensor(table.ids, dtype=torch.long, device=device) for table in sequence.tables()]

    def write(self, layer: _PoolLayer, begin: int, states: tuple[torch.Tensor, ...]) -> None:
        for part, source in zip(layer.parts, states, strict=True):
            wanted = (1, part.shape[2], source.shape[-2], part.shape[3])
            if source.shape != wanted or source.dtype != part.dtype:
                raise InvalidArgumentError(
                    f"layer {layer.number} has {source.dtype} states of shape {tuple(source.shape)}, "
                    f"but the pool takes {part.dtype} of shape {wanted}"
                )
            part[self._cells(layer, begin, begin + wanted[2])] = source[0].detach().transpose(0, 1).to(self._device)

    def read(self, layer: _PoolLayer, begin: int, end: int) -> list[torch.Tensor]:
        cells = self._cells(layer, begin, end)
        return [part[cells].transpose(0, 1).unsqueeze(0) for part in layer.parts]

    def _cells(self, layer: _PoolLayer, begin: int, end: int) -> tuple[torch.Tensor, torch.Tensor]:
        block_size = layer.parts[0].shape[1]
        tokens = torch.arange(begin, end, device=self._device)
        return self._tables[layer.group][tokens // block_size], tokens % block_size


class _Stream:
    """Copies a prompt's layers to the pool as they are computed, and announces them."""

    def __init__(self, layers: dict[int, _PoolLayer], pages: _Pages, computed: int, transfer: Transfer) -> None:
        self._layers = layers
        self._pages = pages
        self._transfer = transfer
        self._tokens = transfer.ticket.tokens
        self._written = dict.fromkeys(layers, computed)
        self._unfinished = set(layers)

    def add(self, number: int, begin: int, keys: torch.Tensor, values: torch.Tensor) -> None:
        if begin != self._written[number]:
            raise InvalidArgumentError(
                f"layer {number} was cut to {begin} tokens after {self._written[number]} were sent"
            )
        end = begin + keys.shape[-2]
        if end > self._tokens:
            raise InvalidArgumentError(
                f"the model ran over {end} tokens of a prompt of {self._tokens}: "
                "give it only those from cache.get_seq_length() on"
            )
        self._pages.write(self._layers[number], begin, (keys, values))
        self._written[number] = end
        if end == self._tokens:
            self._unfinished.discard(number)
        # The very last data waits for the payload.
        if self._unfinished:
            self._transfer.mark_ready(layers=number, tokens=end)

    def finish(self, payload: bytes) -> None:
        if self._unfinished:
            number = min(self._unfinished)
            raise InvalidArgumentError(f"layer {number} has {self._written[number]} of {self._tokens} prompt tokens")
        self._transfer.mark_ready(payload=payload)


class StreamingCache(DynamicCache):
    """What Adapter.stream gives. After the `with` block it is an ordinary DynamicCache."""

    transfer: Transfer
    """The offer, whose ticket can go to the generation side at once."""

    payload: bytes = b""
    """Goes with the last layer. Set it inside the `with` block."""

    _stream: _Stream | None = None

    def update(
        self, key_states: torch.Tensor, value_states: torch.Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> Any:
        if self._stream is not None:
            self._stream.add(layer_idx, self.get_seq_length(layer_idx), key_states, value_states)
        return super().update(key_states, value_states, layer_idx, *args, **kwargs)


class Adapter:
    """Moves one model's caches through a pool that was made from cache_spec(model), and a transceiver on that pool.

    `tokens` is always the whole prompt, as a flat sequence or tensor of ids. `input_key` names whatever else the model
    is given, such as a digest of images. Requests share a prefix, or are fetched from each other, only if their salts,
    their input keys and the model's present weights are equal.
    """

    def __init__(self, model: PreTrainedModel, manager: KvCacheManager, transceiver: Transceiver) -> None:
        layout = manager.layout
        if layout.topology.ranks != 1:
            raise UnsupportedError(f"a transformers model needs a pool of the whole cache, not of {layout.topology}")
        self._layers = {
            number: _PoolLayer(number, index, group.window, [torch.from_dlpack(part).transpose(1, 2) for part in parts])
            for index, group in enumerate(layout.spec.groups)
            for number, parts in zip(group.layers, layout.tensors(index), strict=True)
        }
        first = self._layers[layout.spec.groups[0].layers[0]].parts[0]
        if torch.from_dlpack(transceiver.layout.tensors()[0][0]).data_ptr() != first.data_ptr():
            raise InvalidArgumentError("the transceiver was not made from this manager's layout")
        self._pool_device = first.device
        self._model = model
        self._manager = manager
        self._transceiver = transceiver
        self._keys = ModelKeys(model, layout.spec)

    def allocate(self, tokens: object, *, salt: str = "", input_key: str = "") -> Sequence:
        """Blocks for a caller that fetches into the pool itself, and then calls `restore`."""
        key = input_key + self._keys.suffix(_count(tokens))
        return self._manager.allocate(tokens, salt=salt, input_key=key, for_fetch=True)

    @contextlib.contextmanager
    def stream(self, id: str, tokens: object, *, salt: str = "", input_key: str = "") -> Iterator[StreamingCache]:
        """Offers a prompt before it is computed, and sends each layer as the model adds it to the cache.

        The cache starts with the longest prefix that the pool has, so run the model over the tokens from
        `cache.get_seq_length()` on, at once or in chunks. An exception cancels the offer. A call of the model raises if
        it has other tokens, or inputs beside them and there is no `input_key`.
        """
        require_key_for_media(self._model, tokens, input_key)
        suffix = self._keys.suffix(_count(tokens))
        with self._manager.allocate(tokens, salt=salt, input_key=input_key + suffix) as sequence:
            pages = _Pages(sequence, self._pool_device)
            cache = StreamingCache(config=self._model.config)
            self._fill(cache, pages, sequence.computed_tokens)

            def check(arguments: dict[str, Any]) -> None:
                require_prompt(arguments, tokens, cache.get_seq_length(), keyed=bool(input_key))
                self._keys.require(suffix, sequence.tokens)

            cache.transfer = self._transceiver.offer(id, sequence.blocks(), streaming=True)
            try:
                cache._stream = stream = _Stream(self._layers, pages, sequence.computed_tokens, cache.transfer)
                with checked_calls(self._model, cache, check):
                    yield cache
                stream.finish(cache.payload)
            except BaseException:
                cache.transfer.cancel()
                raise
            finally:
                cache._stream = None
            sequence.mark_computed()

    def offer(
        self, id: str, tokens: object, cache: DynamicCache, *, payload: bytes = b"", salt: str = "", input_key: str = ""
    ) -> Transfer:
        """Offers a copy of a cache that the model, as it is now, computed from exactly `tokens`."""
        require_key_for_media(self._model, tokens, input_key)
        with self.allocate(tokens, salt=salt, input_key=input_key) as sequence:
            pages = _Pages(sequence, self._pool_device)
            for layer in self._layers.values():
                if (held := cache.get_seq_length(layer.number)) != sequence.tokens:
                    raise InvalidArgumentError(f"layer {layer.number} holds {held} tokens, not {sequence.tokens}")
                begin = max(sequence.computed_tokens, layer.first_kept(held))
                source = cache.layers[layer.number]
                skipped = begin - (held - source.keys.shape[-2])
                if skipped < 0:
                    raise MismatchError(f"the pool keeps more of layer {layer.number} than the cache does")
                pages.write(layer, begin, (source.keys[..., skipped:, :], source.values[..., skipped:, :]))
            sequence.mark_filled()
            return self._transceiver.offer(id, sequence.blocks(), payload=payload)

    def fetch(
        self,
        ticket: Ticket | str,
        tokens: object = None,
        *,
        salt: str = "",
        input_key: str = "",
        timeout: Duration | None = None,
    ) -> tuple[DynamicCache, Outcome]:
        """Waits for a request's cache, and raises if the transfer fails. With `tokens`, a known prefix is reused."""
        ticket = as_ticket(ticket)
        with self.allocate(ticket.tokens if tokens is None else tokens, salt=salt, input_key=input_key) as sequence:
            transfer = self._transceiver.fetch(ticket, sequence.blocks(), timeout=timeout)
            try:
                outcome = transfer.wait()
            except BaseException:
                transfer.cancel()
                raise
            if isinstance(outcome.error, MismatchError) and "input key" in str(outcome.error):
                raise MismatchError(f"{outcome.error}. The key also changes if a model's weights or active adapters do")
            outcome.check()
            return self._copy(sequence), outcome

    def restore(self, sequence: Sequence) -> DynamicCache:
        """A copy of a sequence's computed tokens, for a caller that fetches into the pool itself."""
        self._keys.require(sequence.blocks().input_key, sequence.tokens)
        return self._copy(sequence)

    def _copy(self, sequence: Sequence) -> DynamicCache:
        cache = DynamicCache(config=self._model.config)
        self._fill(cache, _Pages(sequence, self._pool_device), sequence.computed_tokens)
        return cache

    def _fill(self, cache: DynamicCache, pages: _Pages, tokens: int) -> None:
        if tokens == 0:
            return
        for number, layer in self._layers.items():
            keys, values = pages.read(layer, layer.first_kept(tokens), tokens)
            cache.update(keys.to(self._model.device), values.to(self._model.device), number)
            if layer.window:
                cache.layers[number].cumulative_length = tokens
