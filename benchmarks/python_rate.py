#!/usr/bin/env python3
"""Times a transfer between two Python processes beside the same one in `kvferry bench`, and prints the ratio.

As the benchmark does, it shuffles the blocks, poisons the destination, times from the fetch call to its outcome and
checks every byte afterwards. The two take turns, so that a change in the machine's load falls on both.
Needs NumPy, and PyTorch for --memory cuda.
"""

import argparse
import json
import multiprocessing
import statistics
import subprocess
import sys
import time
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import Any

import numpy

import kvferry

BLOCK_SIZE = 16
TIMEOUT = 300


class Side:
    def __init__(self, arguments: argparse.Namespace, seed: int) -> None:
        count = -(-arguments.tokens // BLOCK_SIZE)
        spec = kvferry.CacheSpec.from_model(arguments.model)
        layout = kvferry.KvCacheManager(spec, memory=arguments.memory, blocks=[count], block_size=BLOCK_SIZE).layout
        self.table = numpy.random.default_rng(seed).permutation(count)
        self.blocks = kvferry.Blocks(count * BLOCK_SIZE, [self.table])
        self.node = kvferry.Transceiver(layout, path=arguments.path, lease=TIMEOUT, timeout=TIMEOUT)
        self.library: Any = numpy
        if arguments.memory == "cuda":
            import torch

            self.library = torch
        self.parts = [self.library.from_dlpack(part) for layer in layout.tensors(raw=True) for part in layer]

    def patterns(self) -> Iterator[tuple[Any, Any]]:
        """Each part with the bytes that it should hold, in token order."""
        for index, part in enumerate(self.parts):
            words = numpy.random.PCG64(index).random_raw(part.nbytes // 8)
            pattern = words.view(numpy.uint8).reshape(part.shape)
            yield part, pattern if self.library is numpy else self.library.from_numpy(pattern).cuda()

    def synchronize(self) -> None:
        if self.library is not numpy:
            self.library.cuda.synchronize()


def offer_on_demand(arguments: argparse.Namespace, pipe: Connection) -> None:
    side = Side(arguments, seed=1)
    for part, pattern in side.patterns():
        part[side.table] = pattern
    side.synchronize()
    while pipe.recv_bytes():
        offer = side.node.offer(kvferry.new_transfer_id(), side.blocks)
        pipe.send_bytes(str(offer.ticket).encode())
        offer.wait().check()


def python_rate(arguments: argparse.Namespace) -> float:
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    context = spawn.Process(target=offer_on_demand, args=(arguments, theirs), daemon=True)
    context.start()
    theirs.close()
    side = Side(arguments, seed=2)
    rates = []
    with side.node:
        for _ in range(1 + arguments.repeat):
            for part in side.parts:
                part[...] = 0xA5
            side.synchronize()
            ours.send_bytes(b"offer")
            ticket = ours.recv_bytes().decode()
            began = time.perf_counter()
            outcome = side.node.fetch(ticket, side.blocks).wait().check()
            rates.append(outcome.bytes / (time.perf_counter() - began) / 1e9)
        ours.send_bytes(b"")
        context.join()
    if not all((part[side.table] == pattern).all() for part, pattern in side.patterns()):
        sys.exit("the bytes that arrived are wrong")
    return statistics.median(rates[1:])


def native_rate(arguments: argparse.Namespace) -> float:
    flags = [f"--{name}={getattr(arguments, name)}" for name in ("model", "tokens", "memory", "path", "repeat")]
    command = [sys.executable, "-m", "kvferry", "bench", "--json", f"--block-size={BLOCK_SIZE}", *flags]
    return float(json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)["gb_per_s"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="llama-3.1-8b", help="one whose layers are all alike")
    parser.add_argument("--tokens", type=int, default=8192)
    parser.add_argument("--memory", default="host", choices=["host", "cuda"])
    parser.add_argument("--path", default="ucx-tcp", choices=["direct", "tcp", "ucx", "ucx-tcp"])
    parser.add_argument("--repeat", type=int, default=5, help="samples in a turn, after a warm-up")
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()

    turns = [(native_rate(arguments), python_rate(arguments)) for _ in range(arguments.turns)]
    native, python = (statistics.median(rates) for rates in zip(*turns, strict=True))
    print(json.dumps({"cpp_gb_per_s": native, "python_gb_per_s": python, "ratio": python / native, "turns": turns}))


if __name__ == "__main__":
    main()
