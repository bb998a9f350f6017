"""A side whose cache is one CUDA tensor for each layer, from whatever allocator its environment names."""

import torch

import kvferry
from support import PATIENCE, SMALL

DEVICE = "cuda:0"

# 48 MiB a layer, so that each spans several of the 20 MiB pieces of an expandable segment.
LAYERS, BLOCKS, HEADS, BLOCK_SIZE, HEAD_SIZE = 3, 384, 8, 16, 128


def _noise(seed):
    generator = torch.Generator(DEVICE).manual_seed(seed)
    shape = (2, BLOCKS, HEADS, BLOCK_SIZE, HEAD_SIZE)
    return [torch.rand(shape, device=DEVICE, generator=generator) for _ in range(LAYERS)]


class TensorSide:
    node = None

    def open(self, seed, options):
        """Says whether the tensors lie in expandable segments."""
        self.close()
        self.layers = _noise(seed)
        torch.cuda.synchronize()
        spec = kvferry.CacheSpec.attention(LAYERS, HEADS, HEAD_SIZE, "fp32")
        layout = kvferry.Layout(spec, [part for layer in self.layers for part in layer])
        self.node = kvferry.Transceiver(layout, lease=PATIENCE, timeout=PATIENCE, **SMALL, **options)
        return any(segment["is_expandable"] for segment in torch.cuda.memory_snapshot())

    def close(self):
        if self.node is not None:
            self.node.close()

    def offer(self):
        blocks = kvferry.Blocks(BLOCKS * BLOCK_SIZE, [list(range(BLOCKS))])
        return str(self.node.offer(kvferry.new_transfer_id(), blocks).ticket)

    def fetch(self, ticket, senders_seed):
        blocks = kvferry.Blocks(BLOCKS * BLOCK_SIZE, [list(reversed(range(BLOCKS)))])
        route = self.node.fetch(ticket, blocks).wait().check().route
        pairs = zip(self.layers, _noise(senders_seed), strict=True)
        intact = all(torch.equal(ours.flip(1), theirs) for ours, theirs in pairs)
        return {"intact": intact, "path": route.path, "why": route.reason}
