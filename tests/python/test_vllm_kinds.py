"""Caches that pool tokens, chunked attention, decode context parallelism, and pipelines of unlike layers."""

import json
import os
from importlib import metadata
from pathlib import Path

import pytest

import kvferry
from kvferry import errors
from support import prompt_of

pytest.importorskip("vllm")

from vllm.config import CacheConfig, DeviceConfig, VllmConfig

import vllm_pooled_model
from kvferry.vllm import _vllm_cache
from test_vllm_streaming import LONG, Router
from test_vllm_turns import HELD, PROMPT, TURNS, reused, turn
from vllm_engine import Engine, model_config, write_checkpoint
from vllm_pair import BYTES_PER_TOKEN

TOO_OLD = metadata.version("vllm").startswith("0.35.")
needs_0_36 = pytest.mark.skipif(TOO_OLD, reason="on vLLM 0.35 these kinds are refused, which the last test checks")

POOLED = {
    "block_size": 256,
    "blocks": 512,
    "backend": "FLASHMLA_SPARSE_DSV4",
    "cache_dtype": "fp8_ds_mla",
    "order": "BLHNC",
}
CPU = {"backend": "CPU_ATTN", "order": "LBHNC"}


def named(value):
    return value if isinstance(value, str) else ",".join(f"{k}={v}" for k, v in value.items() if k not in POOLED)


def published_configs():
    data = os.environ.get("KVFERRY_TEST_DATA")
    return sorted(Path(data, "checkpoints").glob("*DeepSeek-V4*")) if data else []


@pytest.mark.parametrize("folder", published_configs(), ids=lambda folder: folder.name)
@pytest.mark.parametrize(("dtype", "cache_dtype"), [(None, "fp8_ds_mla"), ("bf16", "auto")])
def test_deepseek_v4_is_sized_as_vllm_sizes_it(folder, dtype, cache_dtype):
    model = json.loads((folder / "config.json").read_text())
    config = VllmConfig(device_config=DeviceConfig("cpu"), cache_config=CacheConfig(block_size=256))
    config.cache_config.cache_dtype = cache_dtype
    ratios = [max(1, ratio) for ratio in model["compress_ratios"][: model["num_hidden_layers"]]]
    caches = vllm_pooled_model.layer_configs(
        config, ratios, model["head_dim"], model["index_head_dim"], model["sliding_window"]
    ).values()

    size = kvferry.size_of(kvferry.CacheSpec.from_model(folder, dtype))
    for tokens in (3, 127, 1001, 32768):
        expected = 0
        for cache in caches:
            kept = min(tokens, getattr(cache.manager_config.params, "sliding_window", tokens))
            expected += (
                cache.spec.get_num_kernel_states(kept) * cache.spec.num_heads * cache.spec.state_content_size_bytes
            )
        assert size.bytes_for(tokens) == expected


@needs_0_36
@pytest.mark.parametrize(
    ("context", "generation"),
    [
        ({"tp": 2, "cache_dtype": "auto"}, {"path": "tcp", "cache_dtype": "auto"}),
        ({"pp": 2}, {"tp": 2}),
    ],
    ids=named,
)
def test_a_pooled_cache_moves_with_what_its_unfinished_cells_need(make_pair, tmp_path, context, generation):
    model = model_config(write_checkpoint(tmp_path, 5, max_position_embeddings=1024), max_model_len=1024)
    pair = make_pair("RSHSH", POOLED | {"model": model} | context, POOLED | {"model": model} | generation)
    for length in (2, 127, 257, 382):
        # The answer finishes cells of both sizes that the prompt began.
        prompt = prompt_of(length, seed=length)
        assert pair.decode(f"request{length}", prompt, pair.prefill(f"request{length}", prompt), tokens=6) == 1
    assert pair.serve("hit", prompt_of(257, seed=257) + prompt_of(30)) == 1
    pair.settle()
    assert not pair.failures()


@needs_0_36
@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("CCF", {"tp": 2}, {"block_size": 32}),
        ("CF", CPU | {"asynchronous": False}, CPU | {"tp": 2, "path": "tcp"}),
        ("FF", {"tp": 2}, {"tp": 8, "dcp": 2}),
        ("FFD", {}, {"tp": 8, "dcp": 2, "interleave": 4, "block_size": 32, "kernel_block_size": 16, "path": "tcp"}),
        ("FF", CPU, CPU | {"tp": 8, "dcp": 2, "interleave": 16}),
        ("WFWWF", {"pp": 2, "tp": 2}, {"block_size": 32}),
        ("MFMFMF", {"pp": 3}, {"pp": 2, "tp": 2}),
        ("WFWWWF", CPU | {"pp": 2}, CPU),
    ],
    ids=named,
)
def test_the_generation_side_computes_only_the_last_prompt_token(make_pair, layers, context, generation):
    pair = make_pair(layers, context, generation)
    # Each shares a prefix with the one before, and 65 and 129 leave a chunk empty.
    for length in (2, 64, 65, 103, 129, 150):
        assert pair.serve(f"request{length}", prompt_of(150)[:length]) == 1
    pair.decode("local", [*prompt_of(150)[:140], 1, 2], None)
    pair.settle()
    assert not pair.failures()


@needs_0_36
def test_only_the_last_chunk_of_a_chunked_layer_moves(make_pair):
    pair = make_pair("CF")
    pair.serve("request", prompt_of(140))
    assert pair.fetched_bytes() == [(139 + 139 % 64) * BYTES_PER_TOKEN // 2]


@needs_0_36
def test_each_dcp_rank_fetches_only_its_tokens_of_a_latent(make_pair, tmp_path):
    latent = {"model": model_config(write_checkpoint(tmp_path, num_key_value_heads=1)), "backend": "FLASHMLA"}
    pair = make_pair("LL", latent | {"pp": 2}, latent | {"tp": 4, "dcp": 4})
    assert pair.serve("request", prompt_of(102)) == 1
    pair.settle()
    assert sorted(pair.fetched_bytes()) == [tokens * 2 * 16 for tokens in (25, 25, 26, 26)]


@needs_0_36
@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("SH", POOLED, POOLED | {"tp": 2}),
        ("CF", {}, {"block_size": 32}),
        ("FF", {}, {"tp": 8, "dcp": 2}),
        ("WFWF", {"pp": 2}, {}),
        ("FLFL", {"pp": 2}, {"block_size": 32}),
    ],
    ids=named,
)
def test_push_mode(make_pair, layers, context, generation):
    pair = make_pair(layers, context | {"transfer_mode": "push"}, generation)
    assert Router(pair).serve("pushed", LONG) == 1
    pair.settle()
    assert not pair.failures()


@needs_0_36
@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("SH", POOLED, POOLED | {"tp": 2}),
        ("CF", {}, {"block_size": 32}),
        ("WFWF", {"tp": 2}, {"pp": 2}),
    ],
    ids=named,
)
def test_later_turns(make_pair, layers, context, generation):
    pair = make_pair(layers, TURNS | {"prefix_caching": False} | context, TURNS | generation)
    assert reused(pair, turn(pair, "first", PROMPT)) == HELD


@pytest.mark.parametrize("role", ["kv_producer", "kv_both"])
def test_only_the_generation_side_may_use_dcp(role):
    with pytest.raises(errors.UnsupportedError, match="only the generation side"):
        Engine(role, "FF", tp=8, dcp=2)


@needs_0_36
@pytest.mark.parametrize(
    ("role", "layers", "options", "reason"),
    [
        ("kv_consumer", "FF", {"tp": 8, "dcp": 2} | TURNS, "remove bidirectional_kv_xfer"),
        ("kv_consumer", "FF", {"tp": 8, "dcp": 2} | CPU, "--cp-kv-cache-interleave-size 16"),
        ("kv_consumer", "FFD", {"tp": 8, "dcp": 2, "kv_heads": {"D": 16}}, "other heads"),
        ("kv_producer", "SH", POOLED | {"backend": "FLASHMLA_SPARSE_DSV41"}, "only DeepSeek-V4's"),
        ("kv_producer", "WWWF", {"pp": 2}, "stage 0 has none like model.layers.3"),
        ("kv_producer", "FFD", {"pp": 2}, "a drafter's cache"),
    ],
    ids=named,
)
def test_what_cannot_be_moved_stops_start_up(role, layers, options, reason):
    with pytest.raises(errors.UnsupportedError, match=reason):
        Engine(role, layers, **options)


@pytest.mark.parametrize(
    ("layers", "options"), [("FF", {"tp": 8, "dcp": 2}), ("CF", {}), ("SH", POOLED), ("WFWF", {"pp": 2})], ids=named
)
def test_an_earlier_release_is_told_to_upgrade(monkeypatch, layers, options):
    if not TOO_OLD:
        monkeypatch.setattr(_vllm_cache, "_shows_all_stages", lambda _: False)
    with pytest.raises(errors.UnsupportedError, match=r"needs vLLM 0\.36"):
        Engine("kv_consumer", layers, **options)
