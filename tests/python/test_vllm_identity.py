"""A load succeeds only if the same model made the cache from the same input."""

import json
import shutil

import pytest

import kvferry
from support import prompt_of

pytest.importorskip("vllm")

import torch
from safetensors.torch import save_file
from vllm.lora.request import LoRARequest
from vllm.multimodal.inputs import MultiModalFeatureSpec, MultiModalKwargsItem, PlaceholderRange

from kvferry.vllm import _vllm_requests
from vllm_engine import model_config, write_checkpoint

PROMPT = prompt_of(50)
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 10000.0}


def refused(pair, name="request", context=None, generation=None, prompt=PROMPT):
    params = pair.prefill(name, prompt, **context or {})
    pair.generation.add(name, prompt, 4, params, **generation or {})
    computed = pair.finish(name, prompt or [0] * 50)
    assert computed == 1 or pair.failures() == {"mismatch"}
    return computed > 1


def test_the_path_and_the_served_name_do_not_count(make_pair, tmp_path):
    first = model_config(write_checkpoint(tmp_path / "a"), served_model_name="a")
    second = model_config(write_checkpoint(tmp_path / "b"), served_model_name="b")
    assert not refused(make_pair("FF", {"model": first}, {"model": second, "tp": 2}))


def test_a_repository_matches_its_copy_in_a_folder(make_pair, tmp_path, monkeypatch):
    commit = "a" * 40
    snapshot = write_checkpoint(tmp_path / "hub" / "models--maker--model" / "snapshots" / commit)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    named = model_config(snapshot)
    named.model, named.revision = "maker/model", commit
    assert not refused(make_pair("FF", {"model": named}, {}))


@pytest.mark.parametrize(
    ("checkpoint", "options", "engine", "named"),
    [
        ({"weights": 1}, {}, {}, "differ in weights"),
        ({"weights": None}, {}, {}, "not sampled"),
        ({}, {}, {"load_format": "dummy"}, "dummy"),
        ({}, {"hf_overrides": {"rope_parameters": YARN}}, {}, "yarn"),
        ({}, {"quantization": "fp8"}, {}, "quantisation"),
    ],
)
def test_another_model_under_the_same_name_is_refused(
    make_pair, tmp_path, vllm_log, checkpoint, options, engine, named
):
    quantisation = options.get("quantization")
    model = model_config(write_checkpoint(tmp_path, **checkpoint), **{} if quantisation else options)
    pair = make_pair("FF", {}, {"model": model, "quantisation": quantisation} | engine)
    assert refused(pair)
    (line,) = [record.getMessage() for record in vllm_log.records if record.levelname == "ERROR"]
    assert named in line


def test_an_explicit_revision_decides(make_pair, tmp_path):
    other = model_config(write_checkpoint(tmp_path, weights=1))
    assert not refused(make_pair("FF", {"revision": "v1"}, {"revision": "v1", "model": other}))
    assert refused(make_pair("FF", {"revision": "v1"}, {"revision": "v2"}))


def test_dummy_weights_match_each_other(make_pair):
    assert not refused(make_pair("FF", {"load_format": "dummy"}, {"load_format": "dummy"}))


def test_another_drafter_is_refused(make_pair, tmp_path, vllm_log):
    other = model_config(write_checkpoint(tmp_path, layers=1, weights=1))
    assert refused(make_pair("FFD", {}, {"drafter": other}))
    assert "drafter's weights" in vllm_log.text
    assert refused(make_pair("FFD", {}, {"layers": "FF"}))
    assert "Only the context side has a drafter" in vllm_log.text


def test_live_weights_match_only_under_one_version(make_pair):
    pair = make_pair()
    prompts = (prompt_of(50, seed=seed) for seed in range(9))
    pair.generation.core.collective_rpc("compute_weight_checksums")
    assert not refused(pair, "untouched", prompt=next(prompts))
    pair.context.core.collective_rpc("reload_weights")
    assert refused(pair, "one side", prompt=next(prompts))
    pair.generation.core.collective_rpc("finish_weight_update")
    assert refused(pair, "unnamed", prompt=next(prompts))
    pair.context.core.set_weight_version("step 7")
    pair.generation.core.set_weight_version("step 6")
    assert refused(pair, "behind", prompt=next(prompts))
    pair.generation.core.set_weight_version("step 7")
    assert not refused(pair, "level", prompt=next(prompts))
    pair.settle()


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    (folder / "adapter_config.json").write_text(json.dumps({"peft_type": "LORA", "r": 2, "lora_alpha": 4}))
    save_file({"k_proj.lora_A.weight": torch.arange(16.0) + seed}, folder / "adapter_model.safetensors")
    return str(folder)


def test_a_lora_is_known_by_its_content(make_pair, tmp_path):
    pair = make_pair()
    prompts = (prompt_of(50, seed=seed) for seed in range(9))
    ours = {"lora_request": LoRARequest("tuned", 1, write_adapter(tmp_path / "ours", 0))}
    copy = {"lora_request": LoRARequest("alias", 5, shutil.copytree(tmp_path / "ours", tmp_path / "copy").as_posix())}
    other = {"lora_request": LoRARequest("tuned", 1, write_adapter(tmp_path / "other", 1))}
    assert not refused(pair, "copy", ours, copy, next(prompts))
    assert refused(pair, "other", ours, other, next(prompts))
    assert refused(pair, "none", ours, {}, next(prompts))

    # New files count from when the engine loads them.
    write_adapter(tmp_path / "copy", 2)
    assert not refused(pair, "written", ours, copy, next(prompts))
    pair.generation.core.add_lora(copy["lora_request"])
    assert refused(pair, "loaded", ours, copy, next(prompts))


def image(content, offset=4, data=None):
    return {"mm_features": [MultiModalFeatureSpec(data, "image", content, PlaceholderRange(offset, 8), content)]}


@pytest.fixture
def media_pair(make_pair):
    pair = make_pair()
    for engine in (pair.context, pair.generation):
        engine.allow_images()
    return pair


@pytest.mark.parametrize(
    ("context", "generation", "differ"),
    [
        (image("cat"), image("cat"), False),
        (image("cat"), image("dog"), True),
        (image("cat"), image("cat", offset=5), True),
        ({}, image("cat"), True),
    ],
)
def test_images_count(media_pair, context, generation, differ):
    assert refused(media_pair, "request", context, generation) == differ


def test_an_engine_without_the_image_takes_its_cache_but_never_reuses_it(media_pair):
    assert not refused(media_pair, "cat", image("cat"), {})
    assert not refused(media_pair, "dog", image("dog"), {})
    first, second = media_pair.fetched_bytes()
    assert first == second
    assert media_pair.decode("text", PROMPT, None) == len(PROMPT)


def test_images_that_vllm_only_numbers_are_known_by_their_pixels(make_pair):
    engine = make_pair(context={"prefix_caching": False}).context
    engine.allow_images()

    def known_as(number, pixel):
        data = MultiModalKwargsItem.dummy(4)
        data["dummy"].data.fill_(pixel)
        request = engine.add(f"{number} {pixel}", PROMPT, 1, None, **image(number, data=data))
        return _vllm_requests.media(engine.config, request)

    assert known_as("request-1", 7) == known_as("request-2", 7) != known_as("request-1", 8)


@pytest.mark.parametrize("layers", ["FF", "MF"])
def test_embeddings_count(make_pair, layers):
    pair = make_pair(layers)
    first, second = ({"prompt_embeds": torch.full((50, 64), value, dtype=torch.bfloat16)} for value in (1, 2))
    assert refused(pair, "other", first, second, prompt=None)
    assert not refused(pair, "same", first, first, prompt=None)


def test_a_sender_that_does_not_vouch_is_refused(make_pair, monkeypatch):
    pair = make_pair()
    cache = pair.context.workers[0].connector._worker._own.cache
    vouching = cache.blocks

    def silent(job):
        return kvferry.Blocks(job.tokens, vouching(job).tables, salt=job.salt, input_key=job.input_key)

    monkeypatch.setattr(cache, "blocks", silent)
    assert refused(pair)
