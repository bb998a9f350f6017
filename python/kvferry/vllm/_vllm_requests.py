"""Reads and changes vLLM's requests."""

import hashlib
import re
from typing import Any

import torch

from kvferry.vllm._facts import Position
from kvferry.vllm._vllm import KVCacheConfig, Request, RequestStatus, VllmConfig

_SAMPLE_ID = re.compile(r"(\d{1,6})_(.*)", re.DOTALL)
_PROMPT_ID = re.compile(r"(cmpl-.*?)-(\d{1,6})(?:-[0-9a-f]{8})?", re.DOTALL)
_ROUTER_NAME = re.compile(
    r"(?:\d{1,6}_)?(?:cmpl-(.*?)-\d{1,6}|(?:chatcmpl|generate-tokens)-(.*?))(?:-[0-9a-f]{8})?", re.DOTALL
)


def router_name(request: Request) -> str:
    """The call's X-Request-Id, which the front end wraps in a prefix, the prompt's number and a random suffix."""
    found = _ROUTER_NAME.fullmatch(request.request_id)
    return str(found[1] or found[2] or "" if found else request.request_id)


def position_of(request: Request) -> Position:
    """vLLM's front end makes an engine request of each sample of each prompt, and only their ids relate them."""
    name, prompt, sample = request.request_id, 0, 0
    if found := _SAMPLE_ID.fullmatch(name):
        sample, name = int(found[1]), found[2]
    if found := _PROMPT_ID.fullmatch(name):
        name, prompt = found[1], int(found[2])
    return Position(hashlib.sha256(name.encode(errors="replace")).hexdigest(), prompt, sample)


def transfer_params(request: Request) -> dict[str, Any]:
    return request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}


def is_rejected(request: Request) -> bool:
    """Whether it only stands in for a call that the front end refused, so that the call's offers can be released."""
    return bool(request.abort_immediately)


def is_loading(request: Request) -> bool:
    """True until vLLM has put the loaded blocks in its prefix cache, which is a step after the load ends."""
    return bool(request.status == RequestStatus.WAITING_FOR_REMOTE_KVS)


def ran_to_its_end(request: Request) -> bool:
    return request.status in (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_STOPPED)


def settled_tokens(request: Request) -> int:
    """The leading tokens whose cache is final. A step in flight, or accepted drafts, may have run past the end."""
    return int(min(request.num_computed_tokens - request.num_in_flight_tokens, request.num_tokens - 1))


def can_load(request: Request) -> bool:
    """Not if it wants the prompt's log-probabilities, which no cache holds."""
    return not request.skip_reading_external_kv


def token_ids(request: Request, tokens: int) -> list[int]:
    """With zeros where embeddings stand."""
    return list(request._all_token_ids[:tokens])


def has_embeddings(request: Request) -> bool:
    return request.prompt_embeds is not None


def embeddings(request: Request, tokens: int) -> list[torch.Tensor]:
    if request.prompt_embeds is None:
        return []
    return [request.prompt_embeds[:tokens], torch.tensor((request.prompt_is_token_ids or [False])[:tokens])]


def media(config: VllmConfig, request: Request) -> list[tuple[str, int, int, str]]:
    """The modality, offset, length and hash of each image, sound and video."""
    found = []
    for item in request.mm_features:
        content = item.mm_hash or item.identifier
        # With both caches off vLLM numbers the items instead, and each server counts for itself.
        numbered = config.model_config.multimodal_config.mm_processor_cache_gb == 0
        if numbered and not config.cache_config.enable_prefix_caching and item.data is not None:
            from vllm.multimodal.hasher import MultiModalHasher

            content = MultiModalHasher.hash_kwargs("sha256", **item.data.get_data())
        found.append((item.modality, item.mm_position.offset, item.mm_position.length, content))
    return found


def shorten(config: VllmConfig, cache_config: KVCacheConfig, request: Request, tokens: int) -> None:
    """Drops the prompt's last tokens, and ends the request after one step."""
    for name in ("prompt_token_ids", "prompt_embeds", "prompt_is_token_ids"):
        if (values := getattr(request, name)) is not None:
            setattr(request, name, values[:-tokens])
    del request._all_token_ids[-tokens:]
    request.num_prompt_tokens -= tokens
    request.max_tokens = 1
    request.truncate_block_hashes(cache_config.hash_block_size, config.num_hash_lookahead_tokens)


def set_salt(request: Request, salt: str) -> None:
    request.cache_salt = salt
    request.block_hashes.clear()
    request.update_block_hashes()
