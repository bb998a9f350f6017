"""Signals, forks and exits, each in a process of its own."""

import signal
import subprocess
import sys

import pytest

from support import PATIENCE, run_python

# Both nodes have a transfer that cannot end, and a connection.
BUSY = """
import asyncio, os, signal, sys, threading
import kvferry
from kvferry import errors
from paged import SPEC, Node, blocks

sender, receiver = Node(path="ucx-tcp"), Node(path="ucx-tcp")
offer = sender.offer("stuck", blocks(0, 1), streaming=True)
fetch = receiver.fetch(offer.ticket, blocks(2, 3))
offer.mark_ready(layers=0)
assert fetch.wait_for_layer(0)

async def awaiting():
    await fetch

WAITS = [fetch.wait, lambda: fetch.wait_for_layer(1), lambda: receiver.poll(None), lambda: asyncio.run(awaiting())]
"""


def test_the_package_needs_neither_torch_nor_numpy():
    run_python("""
        import sys
        import kvferry, kvferry.client
        manager = kvferry.KvCacheManager(kvferry.CacheSpec.attention(1, 1, 8, "bf16"), tokens=64)
        kvferry.Transceiver(manager.layout).offer("plain", manager.allocate([1, 2, 3]).blocks())
        assert not {"torch", "numpy"} & set(sys.modules)
    """)


def test_the_import_leaves_sighup_alone():
    source = "from signal import *; signal(SIGHUP, SIG_DFL); import kvferry; raise_signal(SIGHUP)"
    assert subprocess.run([sys.executable, "-c", source], timeout=PATIENCE).returncode == -signal.SIGHUP


def test_ctrl_c_interrupts_every_wait_and_leaves_the_transfer_running():
    source = """
import socket
from kvferry.client import Client, ClientGroup

signal.signal(signal.SIGINT, signal.default_int_handler)
silent = socket.create_server(("127.0.0.1", 0))
address = f"127.0.0.1:{silent.getsockname()[1]}"
others = [
    lambda: receiver.probe(address, 1000),
    Client(address, timeout=1000).status,
    ClientGroup([address] * 2, timeout=1000).status,
    sender.drain,
]
for wait in WAITS + others:
    try:
        threading.Timer(0.2, os.kill, (os.getpid(), signal.SIGINT)).start()
        wait()
        sys.exit("the wait returned")
    except KeyboardInterrupt:
        pass
offer.mark_ready()
fetch.wait().check()
"""
    run_python(BUSY + source)


@pytest.mark.parametrize(
    "ending",
    [
        "",
        "threading.excepthook = lambda raised: raised.exc_type is errors.ClosedError or os._exit(1)\n"
        "for wait in WAITS * 3: threading.Thread(target=wait, daemon=True).start()",
        "offer.mark_ready(); sender.cycle = sender; del sender, offer",
    ],
    ids=["plain", "daemon-threads-waiting", "garbage"],
)
def test_exit_with_transfers_in_flight_is_clean(ending):
    assert run_python(BUSY + ending).stderr == ""


def test_a_forked_child_gets_errors_and_leaves_the_parent_working():
    source = """
manager = kvferry.KvCacheManager(SPEC, tokens=64)
sequence = manager.allocate(16)
pinned = sequence.blocks()
if (child := os.fork()) == 0:
    uses = [lambda: sender.offer("child", blocks(4)), offer.cancel, manager.stats, sequence.tables, *WAITS]
    for use, expected in [*((use, errors.ClosedError) for use in uses), (Node, errors.UnsupportedError)]:
        try:
            use()
            os._exit(1)
        except expected as error:
            assert "fork" in str(error)
    sender.close()
    sys.exit(0)
assert os.waitpid(child, 0)[1] == 0
offer.mark_ready()
fetch.wait().check()
assert (receiver.pages[:, :, 2:4] == sender.pages[:, :, :2]).all()
"""
    run_python(BUSY + source)
