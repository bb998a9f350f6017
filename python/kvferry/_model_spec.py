"""The one way in which every adapter describes a cache, so that a dense model's can pass between engines."""

import math
import os
from collections.abc import Iterator
from dataclasses import dataclass

import torch

from kvferry._core import PartSpec
from kvferry.errors import UnsupportedError

FORMATS = {"float32": "fp32", "float16": "fp16", "bfloat16": "bf16"}
"""PyTorch's names for the types whose cells mean the same in every engine, and their format tags."""

LOADED_WEIGHTS = "weights (loaded)"

# Only SGLang lets a config change which elements RoPE rotates against each other.
ROPE_PAIRS = "rope pairs (rope_is_neox_style)"

# An engine may permute or scale a key as long as it does the same to the query. For these, vLLM, SGLang and
# transformers all store the checkpoint's own K after RoPE, with each head's halves rotated against each other.
_PORTABLE_MODELS = frozenset({"llama", "mistral", "mixtral", "qwen2", "qwen2_moe", "qwen3", "qwen3_moe"})

# Every TP size in use divides this.
_MOST_STATE_HEADS = 64 * 3 * 5 * 7


@dataclass(frozen=True)
class Part:
    name: str
    heads: int  # Over all ranks.
    format: str
    view: torch.Tensor  # Bytes, of shape [blocks, heads, tokens, cell].
    tiled: bool = False

    @property
    def spec(self) -> PartSpec:
        return PartSpec(self.name, self.heads, self.view.shape[3], self.format)


def type_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def group_name(retention: str, index: int) -> str:
    return f"{'attention' if retention == 'all' else retention}{index}"


def engine_entries(engine: str, model_type: str) -> dict[str, str]:
    """Identity entries that keep a model to one engine, unless its cache is known to be the same in all."""
    own = {} if model_type in _PORTABLE_MODELS else {"the engine (which this model type cannot cross)": engine}
    return own | {ROPE_PAIRS: "the model type's"}


def splits_keys() -> bool:
    """Whether each element of K counts as a head. vLLM's CPU backend keeps K transposed, and has no larger cell."""
    return os.environ.get("KVFERRY_SPLIT_KEYS", "0") not in ("", "0")


def split_keys(elements: torch.Tensor, head: int, tp: int) -> Part:
    """`elements` holds one head's keys as bytes, in the shape [blocks, head size, tokens, element]."""
    if elements.shape[3] != 4 or tp != 1:
        raise UnsupportedError("KVFERRY_SPLIT_KEYS needs a float32 cache and one TP rank")
    return Part(f"k{head} (KVFERRY_SPLIT_KEYS)", elements.shape[1], "fp32", elements)


def state_parts(name: str, view: torch.Tensor, shards: int, format: str) -> Iterator[Part]:
    """`view` has the shape [blocks, heads, rows, bytes], and TP divides its heads into `shards` different sets.

    The heads may be single channels. They are joined into as few as any TP size can still divide.
    """
    heads = math.lcm(math.gcd(view.shape[1] * shards, _MOST_STATE_HEADS), shards)
    for number, row in enumerate([view] if view[0].is_contiguous() else view.split(1, dim=2)):
        yield Part(f"{name}_{number}", heads, format, row.view(len(row), heads // shards, 1, -1))
