"""A side whose paged cache is PyTorch's own CUDA tensors, as an engine's is."""

import torch
import transformers

import kvferry
from model_nodes import BLOCK_SIZE, Side, decode, load, next_token, spec_of
from support import PATIENCE, SMALL

DEVICE = "cuda:0"
BLOCKS = 32

# About a tenth of a second.
DELAY_CYCLES = 200_000_000


class GpuSide(Side):
    def open_tensors(self, name, path):
        self.close()
        self.model = load(name, DEVICE)
        config = self.model.config
        shape = (config.num_hidden_layers, BLOCKS, 2, BLOCK_SIZE, config.num_key_value_heads, config.head_dim)
        self.pages = torch.full(shape, torch.nan, dtype=torch.bfloat16, device=DEVICE)
        torch.cuda.synchronize()
        views = [layer[:, part].transpose(1, 2) for layer in self.pages for part in range(2)]
        layout = kvferry.Layout(spec_of(name, DEVICE), views)
        self.node = kvferry.Transceiver(layout, path=path, lease=PATIENCE, timeout=PATIENCE, **SMALL)

    def offer_tensors(self, prompt):
        """The pages are written late, on a side stream, so only an offer that waits for that stream sends them."""
        cache = transformers.DynamicCache(config=self.model.config)
        first = next_token(self.model, prompt, cache)
        table, blocks, within = _cells(len(prompt), seed=1)
        torch.cuda.synchronize()
        self.cache = cache
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(DELAY_CYCLES)
            for pages, layer in zip(self.pages, cache.layers, strict=True):
                for part, states in enumerate((layer.keys, layer.values)):
                    pages[:, part][blocks, within] = states[0].transpose(0, 1)
            offered = kvferry.Blocks(len(prompt), [table])
            return str(self.node.offer(kvferry.new_transfer_id(), offered, payload=str(first).encode()).ticket)

    def generate_tensors(self, ticket, prompt):
        """The pages are wiped late, so only a fetch that waits for that stream survives."""
        table, blocks, within = _cells(len(prompt), seed=2)
        torch.cuda.synchronize()
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(2 * DELAY_CYCLES)
            self.pages.zero_()
            outcome = self.node.fetch(ticket, kvferry.Blocks(len(prompt), [table])).wait().check()
        torch.cuda.synchronize()
        cache = transformers.DynamicCache(config=self.model.config)
        for number, pages in enumerate(self.pages):
            cache.update(*(pages[:, part][blocks, within].transpose(0, 1)[None] for part in range(2)), number)
        return decode(self.model, cache, int(outcome.payload)), {
            "path": outcome.route.path,
            "why": outcome.route.reason,
        }

    def uses_expandable_segments(self):
        return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())


def _cells(tokens, seed):
    table = torch.randperm(BLOCKS, generator=torch.Generator().manual_seed(seed))[: -(-tokens // BLOCK_SIZE)]
    positions = torch.arange(tokens)
    return table.tolist(), table[positions // BLOCK_SIZE].to(DEVICE), (positions % BLOCK_SIZE).to(DEVICE)
