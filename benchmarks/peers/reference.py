"""Writes and checks a rank's pool from block tables alone, with neither kvferry's plans nor the peers' lists."""

from collections.abc import Iterator, Sequence

import numpy

from .cases import Array, Rank, Request, Workload
from .memory import Memory
from .values import LOW_BITS, load_values

POISON = 0xA5
# Multiplying by an odd number permutes the 64-bit words, so no two words of the context side are equal.
_SPREAD = numpy.uint64(0x9E3779B97F4A7C15)


class Reference:
    """Each word is a function of its region, context-side block, head in the model, token and offset.

    With values, that function only flips their low bits, and cells take them in the order of tokens and then heads.
    """

    def __init__(self, workload: Workload, rank: Rank, memory: Memory, regions: Sequence[int]) -> None:
        self._case, self._rank = workload.case, rank
        self._values = load_values(workload.data)
        self._memory = memory
        self._regions = regions
        self._region_bytes = workload.region_bytes(rank)
        self._blocks = workload.pool_blocks
        head_words = workload.case.head_bytes // 8
        self._block_words = numpy.uint64(workload.case.heads * head_words)
        self._own_words = numpy.arange(rank.heads.start * head_words, rank.heads.stop * head_words, dtype=numpy.uint64)

    def write_source(self) -> None:
        blocks = numpy.arange(self._blocks)
        for address, words in self._contents(Request(blocks, blocks)):
            self._memory.write(address, words)
        self._memory.synchronize()

    def poison(self) -> None:
        for address in self._regions:
            self._memory.fill(address, self._region_bytes, POISON)
        self._memory.synchronize()

    def count_wrong_bytes(self, request: Request) -> int:
        """Over the whole pool: blocks outside the request must still be poison."""
        wrong = 0
        for address, words in self._contents(request):
            found = self._memory.read(address, self._region_bytes)
            if not numpy.array_equal(found, words.ravel()):
                wrong += int(numpy.count_nonzero(found.view(numpy.uint8) != words.ravel().view(numpy.uint8)))
        return wrong

    def _contents(self, request: Request) -> Iterator[tuple[int, Array]]:
        """Each region's address and words, which are valid until the next."""
        words, step = self._first_region(request)
        places = None if self._values is None else self._places(request) % self._values.shape[2]
        for region, address in enumerate(self._regions):
            if self._values is None:
                yield address, words
            else:
                layer, part = divmod(region, self._case.parts)
                run = self._values[layer % self._values.shape[0], part % self._values.shape[1]]
                mixed = words.copy()
                mixed[request.destination] = run[places] ^ (words[request.destination] & LOW_BITS)
                yield address, mixed
            words += step

    def _places(self, request: Request) -> Array:
        """Where each word of each block of the request lies in an endless run of values."""
        case, cell_words = self._case, self._case.cell_bytes // 8
        block, head, token, word = numpy.ix_(
            request.source, self._rank.heads, range(case.block_size), range(cell_words)
        )
        places = ((block * case.block_size + token) * case.heads + head) * cell_words + word
        return places.reshape(len(request.source), -1)

    def _first_region(self, request: Request) -> tuple[Array, Array]:
        """Its words by block, and what each block's words gain from one region to the next."""
        words = numpy.full((self._blocks, self._own_words.nbytes), POISON, numpy.uint8).view(numpy.uint64)
        firsts = request.source.astype(numpy.uint64)[:, None] * self._block_words
        words[request.destination] = (firsts + self._own_words + numpy.uint64(1)) * _SPREAD
        step = numpy.zeros((self._blocks, 1), numpy.uint64)
        step[request.destination] = self._blocks
        return words, step * self._block_words * _SPREAD
