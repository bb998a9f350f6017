"""Writes a real model's KV cache over some text, for `--data FILE` of bench, replay and compare.

The file is a NumPy array of [layers, K and V, tokens, heads, head size]. NumPy has no bf16, so it holds those bits as
uint16.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

DOCS = Path(__file__).parents[1] / "docs"


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("out", type=Path, help="the file to write, such as cache.npy")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="default: %(default)s")
    add("--tokens", type=int, default=768, help="default: %(default)s")
    add("--text", type=Path, default=DOCS / "reliability.md", help="in UTF-8 (default: docs/reliability.md)")
    arguments = parser.parse_args()
    if arguments.tokens < 1:
        parser.error("--tokens must be at least 1")
    return arguments


def cache_of(name: str, text: str, tokens: int) -> Any:
    import torch
    import transformers

    ids = transformers.AutoTokenizer.from_pretrained(name)(text, return_tensors="pt").input_ids
    if ids.shape[1] < tokens:
        raise ValueError(f"the text has {ids.shape[1]} tokens, and --tokens is {tokens}")
    model = transformers.AutoModel.from_pretrained(name, dtype=torch.bfloat16)
    with torch.inference_mode():
        layers = model(ids[:, :tokens], use_cache=True).past_key_values.layers
    parts = [part[0].transpose(0, 1) for layer in layers for part in (layer.keys, layer.values)]
    if len({part.shape for part in parts}) != 1:
        raise ValueError(f"the layers of {name} do not all keep K and V of one shape")
    return torch.stack(parts).unflatten(0, (len(layers), 2)).view(torch.uint16).numpy()


def main() -> int:
    arguments = parse_arguments()
    import numpy

    try:
        cache = cache_of(arguments.model, arguments.text.read_text(encoding="utf-8-sig"), arguments.tokens)
        with arguments.out.open("wb") as file:
            numpy.save(file, cache)
    except (OSError, ValueError) as error:
        print(f"dump_cache: {error}", file=sys.stderr)
        return 2
    print(f"Wrote {arguments.out}: {' x '.join(map(str, cache.shape))} values, {cache.nbytes / 1e6:.1f} MB")
    return 0


if __name__ == "__main__":
    sys.exit(main())
