"""Describes an SGLang scheduler's pool as a kvferry layout."""

import torch

from kvferry._core import NO_BLOCK, CacheSpec, GroupSpec, Layout
from kvferry._model_spec import FORMATS, Part, group_name, split_keys, splits_keys, state_parts, type_name
from kvferry.errors import UnsupportedError
from kvferry.sglang._facts import Attention, Place, Pool, StatePiece


class SchedulerCache:
    """The layout, and the translation of SGLang's page numbers to its tables."""

    def __init__(self, pool: Pool, place: Place, model: str, revision: str, identity: dict[str, str]) -> None:
        self._pool = pool
        tp, all_stages = place.topology.tp, sum(place.topology.stage_layers)
        groups = {"all": _attention_parts(pool.full, tp)}
        if pool.window:
            groups["window"] = _attention_parts(pool.window, tp)
        groups["state"] = {number: _state_parts(pieces, tp) for number, pieces in pool.states.items()}
        groups = {retention: dict(sorted(layers.items())) for retention, layers in groups.items() if layers}
        self._retentions = list(groups)

        specs = []
        for index, (retention, layers) in enumerate(groups.items()):
            first, *others = ([part.spec for part in parts] for parts in layers.values())
            if any(other != first for other in others):
                raise UnsupportedError("the kvferry back end needs the layers of one of SGLang's pools to be alike")
            numbers = list(range(all_stages) or layers)
            window = pool.window.window if pool.window and retention == "window" else 0
            specs.append(GroupSpec(group_name(retention, index), numbers, first, retention=retention, window=window))
        count = 1 + max(spec.layers[-1] for spec in specs)
        views = [part.view for layers in groups.values() for parts in layers.values() for part in parts]
        self.device = views[0].device
        spec = CacheSpec(count, specs, model=model, revision=revision, identity=identity)
        self.layout = Layout(spec, views, topology=place.topology, rank=place.rank)

    def no_tables(self) -> list[list[int]]:
        return [[] for _ in self._retentions]

    def streamable(self, tokens: int) -> int:
        """The leading tokens of a prompt that can move before its end, when SGLang first names the window's pages."""
        if self._pool.window is None:
            return tokens
        return max(0, tokens - self._pool.window.window) // self._pool.page_size * self._pool.page_size

    def tables(self, pages: list[int], extra: list[int] | None = None, skipped_tokens: int = 0) -> list[list[int]]:
        """`pages` follow the skipped tokens. `extra` has the window's last pages or the state's slot."""
        full = [NO_BLOCK] * (skipped_tokens // self._pool.page_size) + pages
        extra = extra or []
        tables = {"all": full, "window": [NO_BLOCK] * (len(full) - len(extra)) + extra, "state": extra}
        return [tables[retention] for retention in self._retentions]

    def describe(self) -> str:
        spec, groups = self.layout.spec, []
        for group in spec.groups:
            part = group.parts[-1]
            kept = f" in a window of {group.window}" if group.window else ""
            shape = "state" if group.retention == "state" else f"{part.heads} heads{kept}"
            groups.append(f"{len(group.layers)} layers of {part.format} {shape}")
        weights = f"revision {spec.revision}" if spec.revision else spec.identity["weights"]
        pages = f"{self._pool.page_size} tokens a page"
        return f"{spec.model} in {self.layout.memory} memory; {'; '.join(groups)}; {pages}; weights: {weights}"


def _attention_parts(attention: Attention, tp: int) -> dict[int, list[Part]]:
    element = type_name(attention.dtype)
    layers: dict[int, list[Part]] = {number: [] for number in attention.layers}
    for name, tensors in attention.parts.items():
        for parts, tensor in zip(layers.values(), tensors, strict=True):
            if name == "k" and splits_keys():
                heads = tensor.view(torch.uint8).unflatten(3, (tensor.shape[3], -1)).transpose(2, 3).unbind(1)
                parts += [split_keys(elements, number, tp) for number, elements in enumerate(heads)]
            else:
                format = FORMATS.get(element, element)
                parts.append(Part(name, tensor.shape[1] * attention.shards, format, tensor.view(torch.uint8)))
    return layers


def _state_parts(pieces: list[StatePiece], tp: int) -> list[Part]:
    parts: list[Part] = []
    for number, piece in enumerate(pieces):
        format = type_name(piece.view.dtype) + ("" if piece.divisible else f" at TP {tp} only")
        parts += state_parts(f"{piece.name}{number}", piece.view.view(torch.uint8), tp, format)
    return parts
