"""What kvferry reads from a config is what transformers' own model keeps, for each of its causal model types.

A refusal is allowed. A wrong cache is not. Run with -rP to see how many types are right, and why the rest are not.
"""

import collections
import copy
import json
import re

import pytest

import kvferry
from kvferry import errors

pytest.importorskip("torch")
transformers = pytest.importorskip("transformers", minversion="5.27")

from model_types import TYPES, narrow_config, narrow_text_config, run, settings_of, text_class  # noqa: E402

ELEMENT_BYTES = {"fp32": 4, "bf16": 2, "fp8": 1}

# One type for each kind of cache. They must be read, so that refusing everything cannot pass.
READ = """bailing_hybrid bamba bart deepseek_v3 deepseek_v32 dots3_note falcon falcon_h1 gemma3 gemma3n gemma4
    glm_moe_dsa gpt2 gpt_oss jamba kimi_linear lfm2 llama llama4 longcat_flash mamba mamba2 mimo_v2_flash minimax
    minimax_m3_vl_text mistral mllama nemotron_h qwen3_5 qwen3_moe qwen3_next zamba2""".split()  # noqa: SIM905

# Settings that change the cache, and that a type's defaults leave off.
SWITCHES = [
    ("bert", {"add_cross_attention": True}),
    ("doge", {"sliding_window": 9}),
    ("dots3_note_text", {"use_dsa": False}),
    ("falcon", {"new_decoder_architecture": True}),
    ("falcon", {"multi_query": False, "num_kv_heads": 12}),
    ("gemma4_text", {"attention_k_eq_v": True, "num_global_key_value_heads": 1, "num_kv_shared_layers": 6}),
    ("glm_moe_dsa", {"index_topk_freq": 4}),
    ("gpt2", {"add_cross_attention": True}),
    ("gpt_bigcode", {"multi_query": False}),
    ("mistral", {"sliding_window": None}),
    ("mixtral", {"sliding_window": 9}),
    ("phi3", {"sliding_window": 9}),
    ("qwen2", {"use_sliding_window": True, "max_window_layers": 3}),
    ("qwen2_moe", {"use_sliding_window": True, "max_window_layers": 5}),
    ("smollm3", {"use_sliding_window": True, "sliding_window": 9}),
]

SIZES = r"hidden_size|n_embd|d_model|(num|decoder)_(attention_heads|(hidden_)?layers)|n_(head|layer)s?|num_heads"
UNRELATED = r"token|drop|_eps|initializer|_act|bias$|rope_param|position|router|intermediate|expert|tie_word"
ALWAYS_SAVED = r"model_type|transformers_version|is_decoder|vocab_size"


def read(path):
    """What each layer keeps, in the terms of model_types.run(), or the refusal."""
    try:
        spec = kvferry.CacheSpec.from_model(path)
    except (errors.UnsupportedError, errors.InvalidArgumentError) as error:
        return str(error).removeprefix(f"{path}: ")
    layers = collections.defaultdict(dict)
    for group in spec.groups:
        kept = {"window": group.window} if group.window else {}
        for part in group.parts:
            elements = part.cell_bytes // ELEMENT_BYTES[part.format]
            if part.name in ("k", "v"):
                kept[f"cross_{part.name}" if group.retention == "cross" else part.name] = (part.heads, elements)
            elif part.name != "index_scale":  # The engines' FP8 needs it. transformers does not quantise.
                name = part.name.split("_")[0]
                kept[name] = kept.get(name, 0) + part.heads * elements
        for layer in group.layers:
            layers[layer] |= kept
    return dict(layers)


def read_saved(config, folder):
    config.save_pretrained(folder)
    return read(folder / "config.json")


def verdict_on(model_type, folder):
    """Right, wrong, refused or not run, and why."""
    try:
        config = narrow_config(model_type)
    except Exception as error:  # A later release may add a type that needs settings of its own.
        return "not run", repr(error)
    if isinstance(refusal := read_saved(config, folder), str):
        return "refused", refusal.split(", so ")[0]
    try:
        config, real = run(config)
    except Exception as error:
        return "not run", repr(error)
    ours = read_saved(config, folder)
    if isinstance(ours, str):
        return "refused", ours
    if ours == real:
        return "right", ""
    layer = next(layer for layer in (*real, *ours) if real.get(layer) != ours.get(layer))
    return "wrong", f"layer {layer} keeps {real.get(layer)}, not {ours.get(layer)}"


def test_no_type_is_wrong(tmp_path):
    types = collections.defaultdict(dict)
    for model_type in TYPES:
        verdict, reason = verdict_on(model_type, tmp_path)
        types[verdict][model_type] = reason
        if reason:
            print(f"{verdict}: {model_type}: {reason}")
    print(f"transformers {transformers.__version__}:", {verdict: len(found) for verdict, found in types.items()})
    assert types["wrong"] == {}
    assert set(READ) - set(types["right"]) == set()
    assert len(types["right"]) >= 170


@pytest.mark.parametrize(("model_type", "changes"), SWITCHES, ids=[f"{name}-{next(iter(c))}" for name, c in SWITCHES])
def test_a_switch_changes_the_cache_as_in_the_model(model_type, changes, tmp_path):
    config, real = run(narrow_config(model_type, **changes))
    assert read_saved(config, tmp_path) == real


def omissions(saved):
    """Each key that may bear on the cache, and then all but the sizes."""
    keys = [key for key in saved if not re.search(UNRELATED, key) and not re.fullmatch(ALWAYS_SAVED, key)]
    return [[key] for key in keys] + [[key for key in keys if not re.fullmatch(SIZES, key)]]


def test_an_omitted_key_has_the_default_of_its_class(tmp_path):
    """Nested and older configs leave keys out, and the engines then take the config class's values."""
    path = tmp_path / "config.json"
    compared, wrong = 0, []
    for cls in sorted({text_class(model_type) for model_type in TYPES}, key=lambda cls: cls.model_type):
        # Enough heads for any class's default number of KV heads, and a head size that is no class's default.
        wide = {"num_attention_heads": 160, "hidden_size": 960} if "num_attention_heads" in settings_of(cls) else {}
        if "kv_lora_rank" in settings_of(cls):
            wide["num_key_value_heads"] = 160
        try:
            saved = json.loads(narrow_text_config(cls, **wide).to_json_string())
        except Exception:  # The class does not take these sizes.
            continue
        for omitted in omissions(saved):
            trimmed = {key: value for key, value in saved.items() if key not in omitted}
            path.write_text(json.dumps(trimmed))
            if isinstance(ours := read(path), str):
                continue
            try:
                path.write_text(cls.from_dict(copy.deepcopy(trimmed)).to_json_string())
            except Exception:  # No engine loads this config.
                continue
            compared += 1
            if read(path) != ours:
                wrong.append((cls.model_type, omitted))
    assert wrong == []
    assert compared >= 1000
