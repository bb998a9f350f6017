"""The numbers behind `--data normal` and `--data FILE`. Every case's cache is bf16."""

import numpy

from .cases import Array

LOW_BITS = numpy.uint64(0x000F000F000F000F)
"""Those of a word that can change and leave each of its values nearly as it is."""


def load_values(data: str) -> Array | None:
    """64-bit words as [layers, parts, words], or None for "random". Raises ValueError for a file that is no dump."""
    if data == "random":
        return None
    if data == "normal":
        floats = numpy.random.default_rng(0).standard_normal((1, 1, 1 << 18), numpy.float32)
        return (floats.view(numpy.uint32) >> 16).astype(numpy.uint16).view(numpy.uint64)
    try:
        return _read_dump(data)
    except (OSError, ValueError) as error:
        advice = "give random, normal or a file from benchmarks/dump_cache.py"
        raise ValueError(f"--data '{data}': {error}; {advice}") from None


def _read_dump(path: str) -> Array:
    cache = numpy.lib.format.open_memmap(path, mode="r")
    if cache.dtype != numpy.dtype("<u2"):
        raise ValueError("its values are not bf16 stored as uint16")
    if cache.ndim != 5:
        raise ValueError("its shape is not [layers, parts, tokens, heads, head size]")
    if cache.size == 0 or cache[0, 0].size < 8:
        raise ValueError("it has fewer than 8 values for each layer and part")
    runs = cache.reshape(*cache.shape[:2], -1)
    return numpy.ascontiguousarray(runs[..., : runs.shape[2] // 8 * 8]).view(numpy.uint64)
