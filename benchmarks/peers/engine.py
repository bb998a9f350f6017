"""Stands in for a serving engine in prefill: a loop of matrix products in a thread of the context rank's process."""

import itertools
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import numpy

Span = tuple[float, float]
"""A beginning and an end, by time.monotonic()."""

WARM_UP_SECONDS = 0.1
"""A GPU's clock takes this long to settle under load."""


class GpuProducts:
    """The products of `kvferry bench --beside prefill`, on a stream of their own."""

    # Enough that the GPU stays busy while a library holds the interpreter's lock.
    _QUEUED = 8

    def __init__(self) -> None:
        import torch

        self._torch = torch
        options = {"dtype": torch.bfloat16, "device": "cuda:0"}
        self._input = torch.full((8192, 4096), 0.0115, **options)
        self._weight = torch.full((28672, 4096), 0.0115, **options).T
        self._output = torch.empty((8192, 28672), **options)
        self._stream = torch.cuda.Stream()
        torch.cuda.synchronize()

    def ends(self) -> Iterator[float]:
        origin = self._mark()
        origin.synchronize()
        began = time.monotonic()
        queued: deque[Any] = deque()
        try:
            while True:
                with self._torch.cuda.stream(self._stream):
                    self._torch.mm(self._input, self._weight, out=self._output)
                queued.append(self._mark())
                if len(queued) > self._QUEUED:
                    queued[0].synchronize()
                    yield began + origin.elapsed_time(queued.popleft()) / 1e3
        finally:
            self._stream.synchronize()

    def _mark(self) -> Any:
        event = self._torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return event


class HostProducts:
    """Products of a few milliseconds, on one core."""

    def __init__(self) -> None:
        self._input = numpy.ones((128, 1024), numpy.float32)
        self._weight = numpy.ones((1024, 2048), numpy.float32)
        self._output = numpy.empty((128, 2048), numpy.float32)

    def ends(self) -> Iterator[float]:
        while True:
            numpy.matmul(self._input, self._weight, out=self._output)
            yield time.monotonic()


class Engine:
    def __init__(self, gpu: bool) -> None:
        self._products = GpuProducts() if gpu else HostProducts()
        self._thread = ThreadPoolExecutor(1)
        self._running: Future[list[float]]
        self._until = 0.0
        # A library that is polled from Python would otherwise hold up each product for 5 ms.
        sys.setswitchinterval(1e-4)

    def start(self) -> None:
        """Returns when the first product has ended. Raises what the loop raised."""
        self._until = float("inf")
        started = threading.Event()
        self._running = self._thread.submit(self._run, started)
        self._running.add_done_callback(lambda _: started.set())
        started.wait()
        if self._running.done():
            self._running.result()

    def stop(self) -> list[float]:
        """When each product ended. The last ended after this call began."""
        self._until = time.monotonic()
        return self._running.result()

    def _run(self, started: threading.Event) -> list[float]:
        ends = []
        for end in self._products.ends():
            ends.append(end)
            started.set()
            if end > self._until:
                break
        return ends


def lost_seconds(ends: Sequence[float], transfers: Sequence[Span]) -> list[float]:
    """For each transfer, how much longer the products that overlap it took than those that overlap none."""
    products = list(itertools.pairwise(ends))

    def overlap(a: Span, b: Span) -> bool:
        return a[0] < b[1] and b[0] < a[1]

    alone = [product for product in products if not any(overlap(product, each) for each in transfers)]
    settled = [product for product in alone if product[0] >= ends[0] + WARM_UP_SECONDS] or alone or products
    usual = float(numpy.median([end - began for began, end in settled]))
    lost = [0.0] * len(transfers)
    for product in products:
        first = next((index for index, each in enumerate(transfers) if overlap(product, each)), None)
        if first is not None:
            lost[first] += product[1] - product[0] - usual
    return lost
