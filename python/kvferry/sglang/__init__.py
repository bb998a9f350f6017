"""An SGLang back end. Choose it with --disaggregation-transfer-backend kvferry, and SGLang's plug-in loads it."""

from kvferry.sglang import _sglang
from kvferry.sglang._bootstrap import BootstrapServer
from kvferry.sglang._manager import Manager
from kvferry.sglang._receiver import Receiver
from kvferry.sglang._sender import Sender

__all__ = ["CLASSES", "install"]

CLASSES = {"manager": Manager, "sender": Sender, "receiver": Receiver, "bootstrap_server": BootstrapServer}
"""By the values of SGLang's KVClassType."""


def install() -> None:
    """Raises UnsupportedError if this release of SGLang lacks something that the back end needs."""
    _sglang.check_release()
    _sglang.add_hooks(Manager, Sender, Receiver)
