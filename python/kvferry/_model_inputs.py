"""Checks that a transformers model computes a cache from what the cache will be offered and reused as."""

import contextlib
import inspect
from collections.abc import Callable, Iterator, Sized
from typing import Any

import torch

from kvferry.errors import InvalidArgumentError

_MEDIA_TOKENS = [f"{kind}_token_{word}" for kind in ("image", "video", "audio") for word in ("id", "index")]

# They do not bear on the cache.
_OUTPUT_ARGUMENTS = ("labels", "logits_to_keep")

_NEEDS_KEY = "which token ids do not identify: give both sides an input_key, such as a digest of it"


def require_key_for_media(model: Any, tokens: object, input_key: str) -> None:
    """Images of one size have the same placeholder tokens."""
    if input_key or not isinstance(tokens, Sized):
        return
    for name in _MEDIA_TOKENS:
        placeholder = getattr(model.config, name, None)
        if isinstance(placeholder, int) and (torch.as_tensor(tokens) == placeholder).any():
            raise InvalidArgumentError(f"the prompt has placeholders for {name.split('_')[0]} input, {_NEEDS_KEY}")


@contextlib.contextmanager
def checked_calls(model: Any, cache: Any, check: Callable[[dict[str, Any]], None]) -> Iterator[None]:
    """Runs `check` on the named arguments of each call of the model that extends `cache`."""
    names = list(inspect.signature(model.forward).parameters)

    def before(_: object, positional: tuple[object, ...], named: dict[str, object]) -> None:
        arguments = {**dict(zip(names, positional, strict=False)), **named}
        if any(value is cache for value in arguments.values()):
            check({name: value for name, value in arguments.items() if value is not cache})

    with model.register_forward_pre_hook(before, with_kwargs=True):
        yield


def require_prompt(arguments: dict[str, Any], tokens: object, begin: int, *, keyed: bool) -> None:
    """Raises unless the arguments are the prompt's tokens from `begin` on and, without an input key, nothing else."""
    ids = arguments.get("input_ids")
    if ids is not None and isinstance(tokens, Sized):
        given = ids.flatten().tolist()
        wanted = torch.as_tensor(tokens)[begin : begin + len(given)].tolist()
        if given[: len(wanted)] != wanted:
            raise InvalidArgumentError(
                f"the model was given other tokens than the prompt's from {begin} on: "
                "give it only those from cache.get_seq_length() on"
            )
    for name, value in arguments.items():
        if not keyed and name != "input_ids" and _changes_cache(name, value, begin):
            raise InvalidArgumentError(f"the model was given {name}, {_NEEDS_KEY}")


def _changes_cache(name: str, value: Any, begin: int) -> bool:
    """False also for what generate() and tokenizers pass that only spells out a default."""
    if name in _OUTPUT_ARGUMENTS:
        return False
    if not isinstance(value, torch.Tensor):
        return isinstance(value, list | tuple | dict) and len(value) > 0
    if name == "attention_mask":
        return value.dim() != 2 or not value.all()
    if name in ("position_ids", "cache_position"):
        return not (value == torch.arange(begin, begin + value.shape[-1], device=value.device)).all()
    return not name.endswith("token_type_ids") or bool(value.any())
