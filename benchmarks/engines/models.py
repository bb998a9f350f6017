"""Models that need no download. Their tokens are the words t0, t1 and so on."""

import json
import random
from pathlib import Path

from engines.cpu_kernels import HEAD_SIZE
from engines.servers import has_gpu

SMALL_VOCABULARY = 2048
_ON_CPU = {"hidden_size": 256, "intermediate_size": 512, "head_dim": HEAD_SIZE}
# At the CPU's sizes, VLLM_BATCH_INVARIANT does not make one server agree with itself.
_ON_GPU = {"hidden_size": 2048, "intermediate_size": 6144, "head_dim": 128}
SMALL = {"num_hidden_layers": 4, "num_key_value_heads": 2} | (_ON_GPU if has_gpu() else _ON_CPU)
_CHAT_TEMPLATE = "{% for message in messages %}t3 {{ message['content'] }} t4 {% endfor %}t5"


def words(length: int, seed: object) -> str:
    """A prompt of that many tokens."""
    return " ".join(f"t{token}" for token in tokens(length, seed))


def tokens(length: int, seed: object) -> list[int]:
    return random.Random(str(seed)).choices(range(6, SMALL_VOCABULARY), k=length)


def write_small(folder: Path, seed: int = 0) -> Path:
    """A random Llama whose attention outweighs the rest, so that a wrong cache changes its tokens."""
    import torch
    from safetensors.torch import save_file

    hidden, inner = SMALL["hidden_size"], SMALL["intermediate_size"]
    cached = SMALL["num_key_value_heads"] * SMALL["head_dim"]
    _describe(folder, SMALL_VOCABULARY, num_attention_heads=hidden // SMALL["head_dim"], **SMALL)
    # The rows, columns and gain of each matrix.
    shapes = {
        "model.embed_tokens": (SMALL_VOCABULARY, hidden, hidden**0.5 / 2),
        "lm_head": (SMALL_VOCABULARY, hidden, 4.0),
    }
    norms = ["model.norm"]
    for layer in (f"model.layers.{number}" for number in range(SMALL["num_hidden_layers"])):
        norms += [f"{layer}.input_layernorm", f"{layer}.post_attention_layernorm"]
        shapes |= {f"{layer}.self_attn.{name}_proj": (hidden, hidden, 1.5) for name in "qo"}
        shapes |= {f"{layer}.self_attn.{name}_proj": (cached, hidden, 1.25) for name in "kv"}
        shapes |= {f"{layer}.mlp.{name}_proj": (inner, hidden, 1.0) for name in ("gate", "up")}
        shapes[f"{layer}.mlp.down_proj"] = (hidden, inner, 0.5)
    generator = torch.Generator().manual_seed(seed)
    weights = {name: torch.ones(hidden) for name in norms}
    for name, (rows, columns, gain) in shapes.items():
        weights[name] = torch.randn(rows, columns, generator=generator) * gain / columns**0.5
    save_file({f"{name}.weight": weight.bfloat16() for name, weight in weights.items()}, folder / "model.safetensors")
    return folder


def write_8b_config(folder: Path) -> Path:
    """The geometry of Llama-3.1-8B, for --load-format dummy."""
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "head_dim": 128}
    _describe(folder, 128256, num_attention_heads=32, num_key_value_heads=8, **sizes)
    return folder


def _describe(folder: Path, vocabulary: int, **sizes: int) -> None:
    from tokenizers import Tokenizer, models, pre_tokenizers

    folder.mkdir(parents=True, exist_ok=True)
    config = {"architectures": ["LlamaForCausalLM"], "model_type": "llama", "dtype": "bfloat16", "eos_token_id": 2}
    config |= {"vocab_size": vocabulary, "max_position_embeddings": 16384, "tie_word_embeddings": False, **sizes}
    (folder / "config.json").write_text(json.dumps(config))
    tokenizer = Tokenizer(models.WordLevel({f"t{token}": token for token in range(vocabulary)}, unk_token="t0"))
    tokenizer.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "chat_template": _CHAT_TEMPLATE}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
