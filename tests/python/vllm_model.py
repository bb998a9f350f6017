"""Stands in for a model's forward pass in vLLM, and nothing else.

The value of each cell depends on its layer, its head in the whole model and every token up to its own.
The pass first checks all that real attention would read, so a wrong or missing byte fails whichever step would use it.
"""

import itertools
from dataclasses import dataclass, field

import torch
from vllm.model_executor.layers.mamba import mamba_utils
from vllm.model_executor.layers.mamba.mamba_utils import MambaStateShapeCalculator, is_conv_state_dim_first
from vllm.v1.core.single_type_kv_cache_manager import (
    ChunkedLocalAttentionManager,
    FullAttentionManager,
    MambaManager,
    SlidingWindowManager,
)
from vllm.v1.kv_cache_interface import AttentionSpec, KVCacheLayerConfig, MambaSpec, MLAAttentionSpec

VOCABULARY = 1000
KV_HEADS = 4
HEAD_SIZE = 8
WINDOW = 40
CHUNK = 64

# What a pool holds at first. It is NaN in every floating-point type.
POISON = -1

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
    """One letter for each layer: Full attention, sliding Window, Chunked, Latent (MLA), Mamba or a Drafter's."""

    layers: str = "FF"
    kv_heads: dict = field(default_factory=dict)  # For the letters that do not have KV_HEADS.
    undrafted_tokens: int = 0  # The leading tokens for which a drafter's cache must be zeros.

    def kind(self, name):
        return self.layers[int(name.split(".")[2])]

    def layer_configs(self, config):
        tp = config.parallel_config.tensor_parallel_size
        block_size = config.cache_config.block_size

        def attention(kind):
            heads = max(1, self.kv_heads.get(kind, KV_HEADS) // tp)
            return AttentionSpec(block_size=block_size, num_kv_heads=heads, head_size=HEAD_SIZE, dtype=torch.bfloat16)

        latent = MLAAttentionSpec(
            block_size=block_size, num_kv_heads=1, head_size=HEAD_SIZE, dtype=torch.bfloat16, max_tp_shards=1
        )
        kinds = {
            "F": lambda: KVCacheLayerConfig(FullAttentionManager.config(), attention("F")),
            "D": lambda: KVCacheLayerConfig(FullAttentionManager.config(), attention("D"), is_draft=True),
            "W": lambda: KVCacheLayerConfig(SlidingWindowManager.config(sliding_window=WINDOW), attention("W")),
            "C": lambda: KVCacheLayerConfig(
                ChunkedLocalAttentionManager.config(attention_chunk_size=CHUNK), attention("C")
            ),
            "L": lambda: KVCacheLayerConfig(FullAttentionManager.config(), latent),
            "M": lambda: _mamba_config(config, attention("F").page_size_bytes),
        }
        return {f"model.layers.{number}.mixer": kinds[kind]() for number, kind in enumerate(self.layers)}

    def run(self, name, worker, table, block_size, tokens, begin):
        """Runs one layer on one rank over tokens[begin:]."""
        number, kind = int(name.split(".")[2]), self.kind(name)
        cache, tp, tp_index = worker.caches[name], worker.tp, worker.tp_index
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
        first_head = 0 if kind == "L" else tp_index * self.kv_heads.get(kind, KV_HEADS) // tp
        offsets = (torch.arange(heads)[:, None] + first_head) * 1000 + torch.arange(words)
        values = (digests[:, None, None] * 101 + offsets).int()
        if kind == "D":
            values[: min(begin, self.undrafted_tokens)] = 0
        first = {"W": max(0, begin - WINDOW + 1), "C": begin - begin % CHUNK}.get(kind, 0)

        # Under DCP a rank keeps its own tokens only, packed together.
        own = torch.arange(len(tokens)) // worker.interleave % worker.dcp == tp_index % worker.dcp
        values, first, begin = values[own], int(own[:first].sum()), int(own[:begin].sum())
        positions = torch.arange(len(values))
        slots = torch.tensor(table)[positions // block_size] * block_size + positions % block_size
        blocks, within = slots // kernel_size, slots % kernel_size
        read = slice(first, begin)
        if worker.zeroes:
            # Kernels read whole blocks, and mask by multiplying by zero.
            pages = cells.unflatten(0, (worker.blocks, -1))[slots[read.start :] // block_size]
            assert not (pages == POISON).any(), f"{name} reads NaN beside its tokens"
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
    if name_components := getattr(mamba_utils, "create_conv_temporal_state_spec", None):
        # As vLLM's Mamba2 layer does from 0.36 on.
        channels = {"x": HEADS * SIZE // tp, "B": GROUPS * STATE // tp, "C": GROUPS * STATE // tp}
        spec = name_components(spec, channels, conv_part_max_tp_shards=dict.fromkeys("BC", GROUPS))
    return KVCacheLayerConfig(MambaManager.config(enable_prefix_caching=reuse), spec)


def _state(digest, tp, tp_index):
    """One rank's page: its share of x, B and C in each row of the convolution, and then its heads' states."""
    widths = [HEADS * SIZE, GROUPS * STATE, GROUPS * STATE]
    whole = torch.arange(ROWS * sum(widths)).view(ROWS, -1)
    conv = torch.cat([piece.chunk(tp, dim=1)[tp_index] for piece in whole.split(widths, dim=1)], dim=1)
    conv = conv.T if is_conv_state_dim_first() else conv
    ssm = torch.arange(HEADS * SIZE * STATE).chunk(tp)[tp_index] + 500
    return (torch.cat([conv.flatten(), ssm]) + digest * 1000).int().view(torch.uint8)
