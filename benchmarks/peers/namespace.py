"""The peers listen on every interface and check no keys, so they run only where loopback is the only one."""

import fcntl
import os
import shutil
import socket
import struct
import subprocess
import sys

DELAY_DEVICE = "delay0"
"""The long link's device, which leads back to loopback and nowhere else."""

_OUTER = "KVFERRY_PEERS_OUTER_NAMESPACE"
_GET_FLAGS, _SET_FLAGS, _UP = 0x8913, 0x8914, 1
_IFREQ = "16sH22x"


class NotIsolatedError(RuntimeError):
    pass


def _current() -> str:
    return os.readlink("/proc/self/ns/net")


def _flags(interface: str, call: int = _GET_FLAGS, flags: int = 0) -> int:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as handle:
        return int(struct.unpack(_IFREQ, fcntl.ioctl(handle, call, struct.pack(_IFREQ, interface.encode(), flags)))[1])


def require_isolation() -> None:
    if os.environ.get(_OUTER, _current()) == _current():
        raise NotIsolatedError("the peers run only in a network namespace that this benchmark made")
    # Some kernels put tunnel devices in every namespace. They stay down.
    if others := [name for _, name in socket.if_nameindex() if name not in ("lo", DELAY_DEVICE) and _flags(name) & _UP]:
        raise NotIsolatedError(f"the network namespace has interfaces besides loopback: {', '.join(others)}")


def enter() -> None:
    """Starts this program again in a new network namespace, and returns only there."""
    if _OUTER in os.environ:
        require_isolation()
        _flags("lo", _SET_FLAGS, _flags("lo") | _UP)
        return
    unshare = shutil.which("unshare")
    if unshare is None:
        raise NotIsolatedError("making a network namespace needs util-linux's unshare")
    for options in (["--net"], ["--net", "--map-root-user"]):
        trial = subprocess.run([unshare, *options, "true"], capture_output=True, text=True, check=False)
        if trial.returncode == 0:
            command = [unshare, *options, sys.executable, *sys.orig_argv[1:]]
            os.execve(unshare, command, {**os.environ, _OUTER: _current()})
    raise NotIsolatedError(f"cannot make a network namespace, and will not run without: {trial.stderr.strip()}")
