"""Host and GPU memory by address. The GPU is reached through the driver, which loads much faster than PyTorch."""

import ctypes
import mmap
import re
from pathlib import Path
from typing import Protocol

import numpy

from .cases import Array

HUGE_PAGE = 2 << 20
_MADV_COLLAPSE = 25


class Memory(Protocol):
    def allocate(self, size: int) -> int:
        """Memory that lasts as long as this object."""

    def fill(self, address: int, size: int, byte: int) -> None: ...

    def write(self, address: int, words: Array) -> None: ...

    def read(self, address: int, size: int) -> Array:
        """64-bit words, valid until the next call."""

    def synchronize(self) -> None: ...


class HostMemory:
    def __init__(self) -> None:
        self._mappings: list[mmap.mmap] = []

    def allocate(self, size: int) -> int:
        """Asks for huge pages in both of the ways that kvferry's pools do."""
        size = -(-size // HUGE_PAGE) * HUGE_PAGE
        mapping = mmap.mmap(-1, size + HUGE_PAGE, flags=mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
        self._mappings.append(mapping)
        start = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        address = start + -start % HUGE_PAGE
        # Either advice may be refused. huge_page_share() reports what came of them.
        advise = ctypes.CDLL(None).madvise
        advise(ctypes.c_void_p(address), ctypes.c_size_t(size), mmap.MADV_HUGEPAGE)
        self.fill(address, size, 0)
        advise(ctypes.c_void_p(address), ctypes.c_size_t(size), _MADV_COLLAPSE)
        return address

    def fill(self, address: int, size: int, byte: int) -> None:
        ctypes.memset(address, byte, size)

    def write(self, address: int, words: Array) -> None:
        ctypes.memmove(address, words.ctypes.data, words.nbytes)

    def read(self, address: int, size: int) -> Array:
        return numpy.frombuffer((ctypes.c_char * size).from_address(address), numpy.uint64)

    def synchronize(self) -> None:
        pass


class GpuMemory:
    """The first visible GPU, in its primary context, which the libraries' CUDA runtimes use too."""

    def __init__(self) -> None:
        self._driver = ctypes.CDLL("libcuda.so.1")
        self._words = numpy.empty(0, numpy.uint64)
        device, context = ctypes.c_int(), ctypes.c_void_p()
        self._call("cuInit", 0)
        self._call("cuDeviceGet", ctypes.byref(device), 0)
        self._call("cuDevicePrimaryCtxRetain", ctypes.byref(context), device)
        self._call("cuCtxSetCurrent", context)

    def allocate(self, size: int) -> int:
        address = ctypes.c_uint64()
        self._call("cuMemAlloc_v2", ctypes.byref(address), ctypes.c_size_t(-(-size // HUGE_PAGE) * HUGE_PAGE))
        return address.value

    def fill(self, address: int, size: int, byte: int) -> None:
        self._call("cuMemsetD8_v2", ctypes.c_uint64(address), ctypes.c_ubyte(byte), ctypes.c_size_t(size))

    def write(self, address: int, words: Array) -> None:
        host = ctypes.c_void_p(words.ctypes.data)
        self._call("cuMemcpyHtoD_v2", ctypes.c_uint64(address), host, ctypes.c_size_t(words.nbytes))

    def read(self, address: int, size: int) -> Array:
        if self._words.nbytes != size:
            self._words = numpy.empty(size // 8, numpy.uint64)
        host = ctypes.c_void_p(self._words.ctypes.data)
        self._call("cuMemcpyDtoH_v2", host, ctypes.c_uint64(address), ctypes.c_size_t(size))
        return self._words

    def synchronize(self) -> None:
        self._call("cuCtxSynchronize")

    def _call(self, name: str, *arguments: object) -> None:
        if status := getattr(self._driver, name)(*arguments):
            raise RuntimeError(f"{name} failed with CUDA error {status}")


def huge_page_share(address: int) -> float | None:
    """How much of the host mapping around `address` is in huge pages, if the kernel says."""
    for entry in re.split(r"\n(?=[0-9a-f]+-[0-9a-f]+ )", Path("/proc/self/smaps").read_text()):
        begin, end = (int(text, 16) for text in entry.split(maxsplit=1)[0].split("-"))
        if begin <= address < end:
            kib = {name: int(count) for name, count in re.findall(r"(\w+): +(\d+) kB", entry)}
            huge = kib.get("AnonHugePages", 0) + kib.get("ShmemPmdMapped", 0)
            return round(huge / kib["Rss"], 2) if kib.get("Rss") else None
    return None
