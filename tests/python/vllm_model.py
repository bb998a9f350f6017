"""Stands in for a model's forward pass in vLLM, and nothing else.

The value of each cell depends on its layer, its head in the whole model and every token up to its own.
The pass first checks all that real attention would read, so a wrong or missing byte fails whichever step would use it.
"""

import itertools
from dataclasses import dataclass

import torch
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator, is_conv_state_dim_first
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager, MambaManager, SlidingWindowManager
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec, MLAAttentionSpec

VOCABULARY = 1000
KV_HEADS = 4
HEAD_SIZE = 8
WINDOW = 40

# Mamba2: heads, their size, groups, the state's size, and the convolution's rows.
HEADS, SIZE, GROUPS, STATE, ROWS = 4, 4, 2, 4, 3


def prefix_digests(tokens):
    return list(itertools.accumulate(tokens, lambda digest, token: (digest * 31 + token + 7) % 1_000_003, initial=1))[
        1:
    ]


def expected_output(prompt, count):
    tokens = list(prompt)
    for _ in range(count):
        tokens.append(prefix_digests(tokens)[-1] % VOCABULARY)
    return tokens[len(prompt) :]


@dataclass
class Model:
    """One letter for each layer: Full attention, sliding Window, Latent (MLA) or Mamba."""

    layers: str = "FF"

    def layer_configs(self, config):
        tp = config.parallel_config.tensor_parallel_size
        block_size = config.cache_config.block_size
        heads = max(1, KV_HEADS // tp)
        attention = AttentionSpec(block_size=block_size, num_kv_heads=heads, head_size=HEAD_SIZE, dtype=torch.bfloat16)
        latent = MLAAttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=HEAD_SIZE, dtype=torch.bfloat16, max_tp_shards=1
        )
        kinds = {
            "F": lambda: KVCacheLayerConfig(FullAttentionManager.config(), attention),
            "W": lambda: KVCacheLayerConfig(SlidingWindowManager.config(sliding_window=WINDOW), attention),
            "L": lambda: KVCacheLayerConfig(FullAttentionManager.config(), latent),
            "M": lambda: _mamba_config(config, attention.page_size_bytes),
        }
        return {f"model.layers.{number}.mixer": kinds[kind]() for number, kind in enumerate(self.layers)}

    def run(self, name, cache, table, block_size, tokens, begin, tp, tp_index):
        """Runs one layer on one rank over tokens[begin:]."""
        number = int(name.split(".")[2])
        kind = self.layers[number]
        digests = torch.tensor(prefix_digests(tokens)) + number * 7919
        if kind == "M":
            pages = cache.view(torch.uint8)[:, 0, 0]
            if begin > 0:
                wanted = _state(digests[begin - 1], tp, tp_index)
                assert torch.equal(pages[table[(begin - 1) // block_size], : len(wanted)], wanted), f"{name} is wrong"
            state = _state(digests[-1], tp, tp_index)
            pages[table[(len(tokens) - 1) // block_size], : len(state)] = state
            return

        cells = cache.view(torch.int32).transpose(1, 2)
        kernel_size, heads, words = cells.shape[1:]
        first_head = 0 if kind == "L" else tp_index * KV_HEADS // tp
        offsets = (torch.arange(heads)[:, None] + first_head) * 1000 + torch.arange(words)
        values = (digests[:, None, None] * 101 + offsets).int()
        positions = torch.arange(len(tokens))
        slots = torch.tensor(table)[positions // block_size] * block_size + positions % block_size
        blocks, within = slots // kernel_size, slots % kernel_size
        read = slice(max(0, begin - WINDOW + 1) if kind == "W" else 0, begin)
        assert torch.equal(cells[blocks[read], within[read]], values[read]), f"{name} is wrong before token {begin}"
        cells[blocks[begin:], within[begin:]] = values[begin:]


def _mamba_config(config, page_bytes):
    tp = config.parallel_config.tensor_parallel_size
    reuse = config.cache_config.enable_prefix_caching
    spec = MambaSpec(
        block_size=config.cache_config.block_size if reuse else config.model_config.max_model_len,
        shapes=MambaStateShapeCalculator.mamba2_state_shape(tp, HEADS * SIZE, GROUPS, HEADS, SIZE, STATE, ROWS + 1),
        dtypes=(torch.float32, torch.float32),
        page_size_padded=page_bytes,
    )
    return KVCacheLayerConfig(MambaManager.config(enable_prefix_caching=reuse), spec)


def _state(digest, tp, tp_index):
    """One rank's page: its share of x, B and C in each row of the convolution, and then its heads' states."""
    widths = [HEADS * SIZE, GROUPS * STATE, GROUPS * STATE]
    whole = torch.arange(ROWS * sum(widths)).view(ROWS, -1)
    conv = torch.cat([piece.chunk(tp, dim=1)[tp_index] for piece in whole.split(widths, dim=1)], dim=1)
    conv = conv.T if is_conv_state_dim_first() else conv
    ssm = torch.arange(HEADS * SIZE * STATE).chunk(tp)[tp_index] + 500
    return (torch.cat([conv.flatten(), ssm]) + digest * 1000).int().view(torch.uint8)
