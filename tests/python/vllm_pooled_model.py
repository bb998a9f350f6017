"""Stands in for the forward pass of DeepSeek-V4, over the caches that vLLM's own layers ask for."""

from dataclasses import dataclass
from types import SimpleNamespace

import torch
from vllm.config import set_current_vllm_config

from vllm_model import prefix_digests

# A layer keeps only Recent tokens, or pools them Sparsely or Heavily as well.
RATIOS = {"R": 1, "S": 4, "H": 128}


def layer_configs(config, ratios, head_size=512, index_size=128, window=128):
    """By name, each cache of each layer."""
    from vllm.models.deepseek_v4.attention import DeepseekV4Attention, DeepseekV4IndexerCache
    from vllm.models.deepseek_v4.compressor import CompressorStateCache
    from vllm.v1.attention.backends.mla.sparse_swa import DeepseekV4SWACache

    cache = config.cache_config
    dtype = torch.uint8 if cache.cache_dtype == "fp8_ds_mla" else torch.bfloat16
    found = {}

    def add(kind, name, *arguments, **options):
        found[name] = kind(*arguments, prefix=name, **options).get_kv_cache_config(config)

    with set_current_vllm_config(config):
        for number, ratio in enumerate(ratios):
            name = f"model.layers.{number}.attn"
            add(DeepseekV4SWACache, f"{name}.swa_cache", head_size, window, dtype, cache_config=cache)
            if ratio == 1:
                continue
            # The rest of this layer needs weights and kernels.
            attention = SimpleNamespace(
                compress_ratio=ratio, head_dim=head_size, kv_cache_dtype=cache.cache_dtype, kv_cache_torch_dtype=dtype
            )
            found[name] = DeepseekV4Attention.get_kv_cache_config(attention, config)
            width = 4 if ratio == 4 else 2
            add(CompressorStateCache, f"{name}.compressor.state_cache", width * head_size, torch.float32, ratio)
            if ratio == 4:
                key = index_size + 4 * index_size // 128
                add(
                    DeepseekV4IndexerCache,
                    f"{name}.indexer.k_cache",
                    key,
                    torch.uint8,
                    cache_config=cache,
                    compress_ratio=4,
                )
                add(CompressorStateCache, f"{name}.indexer.compressor.state_cache", 4 * index_size, torch.float32, 4)
    config.compilation_config.static_forward_context.clear()
    return found


@dataclass
class Model:
    layers: str

    def kind(self, name):
        return self.layers[int(name.split(".")[2])]

    def layer_configs(self, config):
        self._configs = layer_configs(config, [RATIOS[kind] for kind in self.layers])
        return self._configs

    def run(self, name, worker, table, block_size, tokens, begin):
        """Checks each cell of one cache that tokens[begin:] may read, and writes those that they finish."""
        own = self._configs[name]
        each = own.spec.tokens_per_state
        window = getattr(own.manager_config.params, "sliding_window", len(tokens))
        numbers = torch.arange(max(0, begin - window + 1) // each, len(tokens) // each)
        old = int((numbers < begin // each).sum())

        cells = worker.caches[name].view(torch.int32)[:, 0]
        # A cell's first and last words stand for it, since whole ones would make the tests slow.
        cells = cells[..., :: cells.shape[2] - 1]
        digests = torch.tensor(prefix_digests(tokens))[(numbers + 1) * each - 1] + 7919 * list(self._configs).index(
            name
        )
        values = (digests[:, None] * 101 + torch.arange(cells.shape[2])).int()
        blocks, within = torch.tensor(table)[numbers * each // block_size], numbers % (block_size // each)
        assert torch.equal(cells[blocks[:old], within[:old]], values[:old]), f"{name} is wrong before token {begin}"
        cells[blocks[old:], within[old:]] = values[old:]
