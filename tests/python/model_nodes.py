"""The two sides of a transformers deployment, and the single process that they must agree with."""

import functools
import hashlib

import torch
import transformers

import kvferry
from kvferry.transformers import Adapter, cache_argument, cache_spec
from support import PATIENCE, SMALL

BLOCK_SIZE = 16
NEW_TOKENS = 6
WINDOW = 24

_TINY = {"vocab_size": 512, "hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 4, "pad_token_id": 0}
_RANDOM = {
    "llama": lambda: transformers.LlamaConfig(num_attention_heads=8, num_key_value_heads=4, head_dim=32, **_TINY),
    "sliding": lambda: transformers.Gemma2Config(
        num_attention_heads=4, num_key_value_heads=2, head_dim=16, sliding_window=WINDOW, **_TINY
    ),
    "only-sliding": lambda: transformers.MistralConfig(
        num_attention_heads=4, num_key_value_heads=2, sliding_window=WINDOW, **_TINY
    ),
    "mla": lambda: transformers.DeepseekV3Config(
        num_attention_heads=4,
        num_key_value_heads=4,
        kv_lora_rank=32,
        q_lora_rank=16,
        qk_rope_head_dim=8,
        qk_nope_head_dim=16,
        v_head_dim=12,
        first_k_dense_replace=4,
        **_TINY,
    ),
}

# Results are compared bit for bit between processes, and the order of a sum can depend on the number of threads.
torch.set_num_threads(1)


@functools.cache
def load(name, device="cpu"):
    """A name that ends in `@bf16` is that model in bf16, as every model is on a GPU."""
    name, _, in_bf16 = name.partition("@")
    dtype = torch.bfloat16 if in_bf16 or device != "cpu" else torch.float32
    if name not in _RANDOM:
        return transformers.AutoModelForCausalLM.from_pretrained(name, dtype=dtype).to(device).eval()
    torch.manual_seed(0)
    config = _RANDOM[name]()
    # With the usual small, tied weights, the next token would hardly depend on the cache.
    config.tie_word_embeddings = False
    config.initializer_range = 0.3
    return transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device, dtype).eval()


@functools.cache
def spec_of(name, device="cpu"):
    return cache_spec(load(name, device))


@torch.no_grad()
def next_token(model, tokens, cache):
    inputs = torch.tensor([tokens], device=model.device)
    return int(model(inputs, use_cache=True, logits_to_keep=1, **{cache_argument(model): cache}).logits[0, -1].argmax())


def digest(cache):
    """Of every bit of the cache, its shapes and its lengths."""
    hashed = hashlib.sha256()
    for layer in cache.layers:
        for states in (layer.keys, layer.values):
            hashed.update(repr((states.shape, states.dtype, layer.get_seq_length())).encode())
            hashed.update(states.contiguous().view(torch.uint8).cpu().numpy().tobytes())
    return hashed.hexdigest()


def decode(model, cache, first):
    result = {"cache": digest(cache), "tokens": [first]}
    while len(result["tokens"]) < NEW_TOKENS:
        result["tokens"].append(next_token(model, result["tokens"][-1:], cache))
    return result


def in_one_process(model, *chunks):
    """The reference, which involves nothing of kvferry's."""
    cache = transformers.DynamicCache(config=model.config)
    for chunk in chunks:
        first = next_token(model, chunk, cache)
    return decode(model, cache, first)


class Side:
    """Either side. Its methods take and give JSON, so that it can run in another process."""

    def __init__(self):
        self.node = None

    def open(self, name, device, path, compression="auto"):
        self.close()
        self.model = load(name, device)
        self.manager = kvferry.KvCacheManager(
            spec_of(name, device), memory=device, tokens=512, block_size=BLOCK_SIZE, request_tokens=128, step_tokens=256
        )
        self.node = kvferry.Transceiver(
            self.manager.layout, path=path, compression=compression, lease=PATIENCE, timeout=PATIENCE, **SMALL
        )
        self.adapter = Adapter(self.model, self.manager, self.node)

    def close(self):
        if self.node is not None:
            self.node.close()

    def reference(self, *chunks):
        return in_one_process(self.model, *chunks)

    def stream(self, prompt):
        with self.adapter.stream(kvferry.new_transfer_id(), prompt) as cache:
            first = next_token(self.model, prompt[cache.get_seq_length() :], cache)
            cache.payload = str(first).encode()
        return str(cache.transfer.ticket)

    def offer(self, prompt):
        cache = transformers.DynamicCache(config=self.model.config)
        first = next_token(self.model, prompt, cache)
        return str(self.adapter.offer(kvferry.new_transfer_id(), prompt, cache, payload=str(first).encode()).ticket)

    def shrinkage(self):
        """Of the last fetch."""
        return self.fetched.bytes / self.fetched.wire_bytes

    def generate(self, ticket, prompt):
        cache, outcome = self.adapter.fetch(ticket, prompt)
        self.fetched = outcome
        moved = {"path": outcome.route.path, "link": outcome.route.link, "skipped": outcome.skipped_bytes}
        return decode(self.model, cache, int(outcome.payload)), moved


def reshard(spec, ticket, topology, path, device="cpu", spoil=False):
    """Fetches a request into other ranks with another block size, and offers it from there. Gives the transfers."""
    ticket = kvferry.Ticket.parse(ticket)
    transfer_id = kvferry.new_transfer_id()
    offers = []
    for rank in range(kvferry.Topology.parse(topology).ranks):
        manager = kvferry.KvCacheManager(spec, memory=device, tokens=256, block_size=7, topology=topology, rank=rank)
        node = kvferry.Transceiver(manager.layout, path=path, lease=PATIENCE, timeout=PATIENCE, **SMALL)
        sequence = manager.allocate(ticket.tokens, for_fetch=True)
        outcome = node.fetch(ticket, sequence.blocks()).wait().check()
        if spoil and rank == 0:
            for layer in manager.layout.tensors():
                for part in layer:
                    torch.from_dlpack(part)[sequence.tables()[0].ids[-2]].mul_(-8)
        offers.append(node.offer(transfer_id, sequence.blocks(), payload=outcome.payload))
    return offers
