"""Builds a narrow instance of a transformers causal model type, and measures the cache that it really keeps."""

import collections
import copy
import dataclasses
import functools
import math
import re

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

TYPES = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
TOKENS = 5
ENCODER_TOKENS = 3

# Enough layers for two rounds of any pattern, and widths that differ from each other, so that reading the wrong key
# gives the wrong size.
NARROW = {
    r"num_hidden_layers|n_layers?|(en|de)coder_layers": 12,
    r"hidden_size|n_embd|d_model|emb_dim": 96,
    r"num_attention_heads|n_heads?|num_heads|(decoder_)?attention_heads": 12,
    r"encoder_attention_heads|swa_num_attention_heads": 6,
    r"num_key_value_heads|num_kv_heads": 2,
    r"swa_num_key_value_heads": 3,
    r"head_dim|kv_channels": 16,
    r"swa_head_dim": 24,
    r"v_head_dim": 10,
    r"kv_lora_rank": 20,
    r"q_lora_rank": 28,
    r"qk_rope_head_dim|rotary_dim": 4,
    r"qk_nope_head_dim": 14,
    r"index(er)?_head_dim": 32,
    r"linear_num_key_heads|linear_num_heads": 3,
    r"linear_num_value_heads": 6,
    r"linear_key_head_dim|linear_head_dim": 6,
    r"linear_value_head_dim": 10,
    r"mamba_n_heads|mamba_num_heads|n_mamba_heads": 8,
    r"mamba_head_dim": 6,
    r"mamba_d_ssm": 48,
    r"mamba_n_?groups|n_groups": 2,
    r"mamba_d_state|(ssm_)?state_size": 7,
    r"(mamba_)?chunk_size": 8,
    r".*intermediate_size.*|.*ffn_dim|.*ffn_hidden_size|dff": 16,
}

# What a type needs beyond that in order to run.
OWN = {
    "bamba": {"attn_layer_indices": [4, 9]},
    "cohere_compass_text": {
        "layer_types": ["sliding_attention", "full_attention"] * 6,
        "rope_parameters": {
            kind: {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [1, 1, 2]}
            for kind in ("sliding_attention", "full_attention")
        },
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"ffn_hidden_size": 16},
    },
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2, "max_window_layers": 9},
    "dots3_note_text": {"num_hidden_layers": 6},
    "gemma3n_text": {"num_kv_shared_layers": 2},
    "gemma4_assistant": {"hidden_size_per_layer_input": 0, "vocab_size_per_layer_input": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "mamba", "attention", "mamba"] * 3},
    "helium": {"head_dim": 8},
    "kolibri1_1": {"index_num_heads": 2, "num_hidden_layers": 50},
    "lfm2": {"full_attn_idxs": [2, 5]},
    "lfm2_moe": {"layer_types": ["conv", "conv", "full_attention", "conv"] * 3},
    "longcat_flash": {"head_dim": 4, "num_layers": 3},
    "minimax_m3_vl_text": {"layer_types": ["full_attention"] * 3 + ["indexed_attention"] * 9, "index_n_heads": 2},
    "mllama_text_model": {"cross_attention_layers": [3, 8]},
    "qwen4_exp_text": {"indexer_n_heads": 4, "indexer_kv_heads": 1, "indexer_budget": 64, "indexer_compress_ratio": 4},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "mamba", "hybrid"] * 4},
}


# Likewise for the config that wraps a multimodal type's decoder.
WRAPPERS = {"dots3_note": {"vision_config": {"adapter_out_dim": 96}, "audio_config": {"adapter_out_dim": 96}}}


def text_class(model_type):
    """The class of the decoder's config, which a multimodal type nests in its own."""
    outer = transformers.CONFIG_MAPPING[model_type]
    inner = outer.sub_configs.get("text_config", outer)
    if inner is transformers.AutoConfig:
        return transformers.CONFIG_MAPPING[outer.sub_configs_defaults["text_config"].model_type]
    return inner


@functools.cache
def settings_of(cls):
    return {field.name: field.default for field in dataclasses.fields(cls)}


def narrow_text_config(inner, **changes):
    defaults = settings_of(inner)
    settings = {name: value for pattern, value in NARROW.items() for name in defaults if re.fullmatch(pattern, name)}
    if "kv_lora_rank" in defaults:
        settings["num_key_value_heads"] = settings["num_attention_heads"]
    if "is_decoder" in defaults and not defaults.get("is_encoder_decoder"):
        settings["is_decoder"] = True
    settings |= {name: 0 for name in defaults if re.fullmatch(r"(pad|bos|eos)_token_id", name)}
    settings |= {"vocab_size": 64} | OWN.get(inner.model_type, {}) | changes
    return inner(**copy.deepcopy(settings))


def narrow_config(model_type, **changes):
    outer, inner = transformers.CONFIG_MAPPING[model_type], text_class(model_type)
    config = narrow_text_config(inner, **OWN.get(model_type, {}) | changes)
    return config if inner is outer else outer(text_config=config, **WRAPPERS.get(model_type, {}))


def instance_of(config):
    """Every weight is a view of one zero, so that neither experts nor a vision tower take memory."""
    if config.model_type == "gemma3n":  # Its vision tower needs timm.
        config = config.text_config
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(
            config, attn_implementation="eager", experts_implementation="eager"
        )
    for module in model.modules():
        for tensors in (module._parameters, module._buffers):
            for name, tensor in tensors.items():
                if tensor is not None:
                    tensors[name] = torch.zeros((), dtype=tensor.dtype).expand(tensor.shape)
    return model.eval()


def tensors_in(value, path=""):
    """Whatever a cache object holds, by its path in the object, so that a new kind of state cannot go unseen."""
    if isinstance(value, torch.Tensor):
        if value.is_floating_point() and value.numel() > 1:
            yield path, tuple(value.shape)
    elif isinstance(value, dict | list | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from tensors_in(item, f"{path}.{key}".lstrip("."))
    elif hasattr(value, "__dict__") and not isinstance(value, type | transformers.PreTrainedConfig):
        yield from tensors_in(vars(value), path)


def add_tensor(kept, name, shape):
    if name in ("keys", "values") and len(shape) == 4 and shape[2] in (TOKENS, ENCODER_TOKENS):
        kept[name[0] if shape[2] == TOKENS else f"cross_{name[0]}"] = (shape[1], shape[3])
    elif name == "compressed_states.indexer" and shape[1] == TOKENS:
        kept["index"] = math.prod(shape) // TOKENS
    elif name.startswith("conv_states"):
        # transformers keeps a column for the current token too, which the next step overwrites.
        kept["conv"] = kept.get("conv", 0) + math.prod(shape[:-1]) * (shape[-1] - 1)
    elif name.startswith("recurrent_states") or not name:
        kept["ssm"] = kept.get("ssm", 0) + math.prod(shape)
    else:
        kept[name] = shape


def window_of(config, cache, layer):
    if config.model_type == "gpt_neo":  # It masks what is outside the window, and never drops it.
        return config.window_size if config.attention_layers[layer] == "local" else 0
    return getattr(getattr(cache, "self_attention_cache", cache).layers[layer], "sliding_window", 0)


def layers_of(config, cache):
    layers = collections.defaultdict(dict)
    for path, shape in tensors_in(cache):
        found = re.fullmatch(r"(?:\w+_attention_cache\.)?(?:layers|linear_cache)\.(\d+)\.?(.*)", path)
        layer, name = (int(found[1]), found[2]) if found else (None, path)
        add_tensor(layers[layer], name, shape)
    for layer, kept in layers.items():
        if "k" in kept and (window := window_of(config, cache, layer)):
            kept["window"] = window
        # MLA's compressed KV and RoPE key are stored as one head's keys and values.
        if "kv_lora_rank" in settings_of(type(config)) and kept.get("k", [0])[0] == 1:
            kept["latent"] = kept.pop("k")[1] + kept.pop("v")[1]
    return dict(layers)


def run(config):
    """Returns the config as a checkpoint has it, and what each layer keeps, counted in elements.

    That is (heads, size) for "k", "v", "cross_k" and "cross_v", a token's "latent" and "index", a request's "conv" and
    "ssm", and the "window".
    """
    model = instance_of(config)
    text = model.config.get_text_config(decoder=True)
    inputs = {"input_ids": torch.ones((1, TOKENS), dtype=torch.long), "use_cache": True}
    if getattr(text, "add_cross_attention", False):
        inputs["encoder_hidden_states"] = torch.zeros((1, ENCODER_TOKENS, text.hidden_size))
    if getattr(text, "cross_attention_layers", None):
        inputs["cross_attention_states"] = torch.zeros((1, ENCODER_TOKENS, text.hidden_size))
    with torch.no_grad():
        output = model(**inputs)
    cache = next((value for value in output.values() if isinstance(value, transformers.Cache)), None)

    if type(model.config) is type(config):
        config = model.config
    config.architectures = [type(model).__name__]
    config.dtype = model.dtype
    return config, layers_of(text, cache)
