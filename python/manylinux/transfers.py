"""Moves a cache between two processes over each path, through whichever kvferry this Python has installed."""

import hashlib
import multiprocessing
import os
import secrets
import ssl
import sys
import weakref
from multiprocessing.connection import Connection
from typing import Any

import kvferry

LINKS = {"direct": "shared-memory", "tcp": "tcp", "ucx": "shared-memory", "ucx-tcp": "tcp"}
SPEC = kvferry.CacheSpec.attention(layers=2, kv_heads=1, head_size=256, dtype="int8")
PROMPT = list(range(1024))


def contents(cache: kvferry.KvCacheManager) -> list[memoryview]:
    tensors: Any = cache.layout.tensors()
    return [memoryview(part) for layer in tensors for part in layer]


def digest(cache: kvferry.KvCacheManager) -> str:
    return hashlib.sha256(b"".join(part.tobytes() for part in contents(cache))).hexdigest()


def send(path: Any, pipe: Connection) -> None:
    cache = kvferry.KvCacheManager(SPEC, memory="host", tokens=len(PROMPT))
    for part in contents(cache):
        part.cast("B")[:] = os.urandom(part.nbytes)
    with kvferry.Transceiver(cache.layout, path=path) as node, cache.allocate(PROMPT) as sequence:
        sequence.mark_computed()
        offer = node.offer(kvferry.new_transfer_id(), sequence.blocks())
        pipe.send((str(offer.ticket), digest(cache)))
        offer.wait().check()


def transfer(path: Any) -> None:
    ours, theirs = multiprocessing.Pipe()
    sender = multiprocessing.get_context("spawn").Process(target=send, args=(path, theirs), daemon=True)
    sender.start()
    theirs.close()
    ticket, sent = ours.recv()
    cache = kvferry.KvCacheManager(SPEC, memory="host", tokens=len(PROMPT))
    with kvferry.Transceiver(cache.layout, path=path) as node, cache.allocate(PROMPT, for_fetch=True) as sequence:
        route = node.fetch(ticket, sequence.blocks()).wait().check().route
        sender.join()
    assert route is not None
    found = (route.path, route.link, route.encrypted, digest(cache), sender.exitcode)
    assert found == (path, LINKS[path], LINKS[path] == "tcp", sent, 0), found
    print(f"Python moved a cache over {path}")


def check_that_tensors_are_let_go() -> None:
    """This needs to know who holds the GIL, which the stable ABI tells in a way of its own."""
    parts = [memoryview(bytearray(1024)).cast("B", (1, 1, 16, 64)) for _ in range(2)]
    watched = weakref.ref(parts[0])
    layout = kvferry.Layout(kvferry.CacheSpec.attention(1, 1, 64, "int8"), parts)
    del parts
    assert watched() is not None
    del layout
    assert watched() is None


def main() -> None:
    assert kvferry.__file__.startswith(sys.prefix), kvferry.__file__
    # With a secret, kvferry's OpenSSL is at work in a process where Python's is too.
    os.environ["KVFERRY_SECRET"] = secrets.token_hex(32)
    ssl.create_default_context()
    for path in LINKS:
        transfer(path)
    check_that_tensors_are_let_go()


if __name__ == "__main__":
    main()
