"""A small cache in NumPy arrays, for tests of the library itself."""

import numpy

import kvferry
from support import PATIENCE, SMALL

LAYERS, HEADS, HEAD_SIZE, BLOCK_SIZE, BLOCKS = 2, 4, 8, 16, 64
SPEC = kvferry.CacheSpec.attention(LAYERS, HEADS, HEAD_SIZE, "fp32")


class Node(kvferry.Transceiver):
    """Its pages start as noise of its own."""

    def __init__(self, **options):
        self.pages = numpy.random.default_rng().random((LAYERS, 2, BLOCKS, HEADS, BLOCK_SIZE, HEAD_SIZE), numpy.float32)
        layout = kvferry.Layout(SPEC, [list(layer) for layer in self.pages])
        super().__init__(layout, **{**SMALL, "lease": PATIENCE, "timeout": PATIENCE, **options})


def blocks(*ids):
    return kvferry.Blocks(len(ids) * BLOCK_SIZE, [ids])


def early_ticket(node, transfer_id, count=1):
    return kvferry.Ticket(transfer_id, count * BLOCK_SIZE, [node.descriptor])
