"""The links between the two sides. All are the namespace's loopback, which two of them slow down."""

import contextlib
import fcntl
import os
import select
import shutil
import struct
import subprocess
import threading
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from .namespace import DELAY_DEVICE, require_isolation

_TUNSETIFF, _IFF_TUN, _IFF_NO_PI = 0x400454CA, 0x1, 0x1000
_PACKET_BYTES = 65535
_SOCKET_BUFFERS = f"4096 131072 {128 << 20}"


class LinkError(RuntimeError):
    """This machine cannot make the link."""


@dataclass(frozen=True)
class Link:
    title: str
    same_host: bool = False
    gbit: float | None = None
    round_trip: float = 0
    """In seconds."""


def links(gbit: float = 10, round_trip_ms: float = 20) -> dict[str, Link]:
    return {
        "same-host": Link("Same host", same_host=True),
        "tcp": Link("TCP"),
        "limited": Link(f"TCP, {gbit:g} Gb/s", gbit=gbit),
        "long": Link(f"TCP, {round_trip_ms:g} ms RTT", round_trip=round_trip_ms / 1e3),
    }


@contextlib.contextmanager
def shaped(link: Link) -> Iterator[None]:
    """Gives loopback the link's rate and round trip for a while. Raises LinkError if it cannot."""
    require_isolation()
    with contextlib.ExitStack() as undo:
        try:
            if link.gbit:
                _run(f"tc qdisc add dev lo root tbf rate {link.gbit * 1e9:.0f}bit burst 512k latency 100ms")
                undo.callback(_run, "tc qdisc del dev lo root")
            if link.round_trip:
                _lengthen(link.round_trip, undo)
        except OSError as error:
            raise LinkError(str(error)) from None
        yield


def _lengthen(round_trip: float, undo: contextlib.ExitStack) -> None:
    """Routes loopback's packets through a delay line, since many kernels lack netem."""
    # Closing the device removes it, with its route and its settings.
    device = os.open("/dev/net/tun", os.O_RDWR | os.O_NONBLOCK)
    undo.callback(os.close, device)
    fcntl.ioctl(device, _TUNSETIFF, struct.pack("16sH22x", DELAY_DEVICE.encode(), _IFF_TUN | _IFF_NO_PI))
    _run(f"ip link set {DELAY_DEVICE} mtu {_PACKET_BYTES} txqueuelen 20000 up")
    _run(f"ip route add 127.0.0.1 dev {DELAY_DEVICE} src 127.0.0.1 table 100")
    for name, value in {
        f"conf/{DELAY_DEVICE}/route_localnet": "1",
        f"conf/{DELAY_DEVICE}/accept_local": "1",
        f"conf/{DELAY_DEVICE}/rp_filter": "0",
        "conf/all/rp_filter": "0",
        # As an operator would tune a long link. It holds for every library.
        "tcp_rmem": _SOCKET_BUFFERS,
        "tcp_wmem": _SOCKET_BUFFERS,
        "tcp_slow_start_after_idle": "0",
        "tcp_no_metrics_save": "1",
    }.items():
        setting = Path("/proc/sys/net/ipv4", name)
        before = setting.read_text()
        setting.write_text(value)
        undo.callback(setting.write_text, before)

    stopping = threading.Event()
    thread = threading.Thread(target=_delay, args=(device, round_trip / 2, stopping))
    thread.start()
    undo.callback(thread.join)
    undo.callback(stopping.set)

    # What a process sends goes to the device. What comes back from the device finds the local table, and is delivered.
    for change, reverse, rule in (
        ("add", "del", "pref 2 table local"),
        ("add", "del", "pref 1 iif lo table 100"),
        ("del", "add", "pref 0 table local"),
    ):
        _run(f"ip rule {change} {rule}")
        undo.callback(_run, f"ip rule {reverse} {rule}")


def _delay(device: int, seconds: float, stopping: threading.Event) -> None:
    """Writes each packet back to the device, `seconds` after it was read."""
    held: deque[tuple[float, bytes]] = deque()
    while not stopping.is_set():
        if held and held[0][0] <= time.monotonic():
            os.write(device, held.popleft()[1])
        try:
            held.append((time.monotonic() + seconds, os.read(device, _PACKET_BYTES)))
        except BlockingIOError:
            select.select([device], [], [], max(0, held[0][0] - time.monotonic()) if held else 0.05)


def _run(command: str) -> None:
    name, *arguments = command.split()
    program = shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")
    if program is None:
        raise LinkError(f"it needs iproute2's {name}")
    done = subprocess.run([program, *arguments], capture_output=True, text=True, check=False)
    if done.returncode != 0:
        raise LinkError(f"'{command}' failed: {done.stderr.strip()}")
