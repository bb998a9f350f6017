"""One exception for each of kvferry's error codes."""

from kvferry import _core


class Error(Exception):
    """Raised for misuse and start-up problems, and held as a value by the outcome of a failed transfer."""

    code: str = "internal"
    """The stable name that the wire and the HTTP API use."""

    @property
    def remedy(self) -> str:
        """What a scheduler should do: "retry", "recompute", "reconfigure" or "restart"."""
        return _core.remedy_for(self.code)


class InvalidArgumentError(Error, ValueError):
    """The caller passed something that can never work."""

    code = "invalid_argument"


class UnsupportedError(Error):
    """This build, machine, model or engine cannot do what was asked."""

    code = "unsupported"


class MismatchError(Error):
    """The two sides disagree on the model, the topology, the request or a version."""

    code = "mismatch"


class DuplicateIdError(Error):
    """The transfer id is in use, or was used before."""

    code = "duplicate_id"


class UnauthenticatedError(Error):
    """The peer does not hold the shared secret."""

    code = "unauthenticated"


class LinkRefusedError(Error):
    """The path or link that the caller demanded is not available to this peer."""

    code = "link_refused"


class OperatingSystemError(Error):
    """The operating system or a library refused: a port in use, an unreadable file."""

    code = "system"


class OutOfMemoryError(Error):
    """A pool or the device has no room at present."""

    code = "out_of_memory"


class BusyError(Error):
    """A limit on pending work was reached."""

    code = "busy"


class UnreachableError(Error, ConnectionError):
    """No connection to the peer could be made."""

    code = "unreachable"


class PeerLostError(Error, ConnectionError):
    """The peer closed its connection, or stopped answering."""

    code = "peer_lost"


class TimedOutError(Error, TimeoutError):
    """The deadline passed."""

    code = "timeout"


class CorruptError(Error):
    """The bytes that arrived failed their checksum or had the wrong length."""

    code = "corrupt"


class ProtocolError(Error):
    """The peer sent something malformed or out of range."""

    code = "protocol"


class CancelledError(Error):
    """Either side cancelled the transfer."""

    code = "cancelled"


class LeaseExpiredError(Error):
    """The offer's lease ran out."""

    code = "lease_expired"


class OfferEndedError(Error):
    """The offer was already fetched or released."""

    code = "offer_ended"


class StaleTicketError(Error):
    """The context rank restarted after it issued the ticket."""

    code = "stale_ticket"


class NotFoundError(Error):
    """No such sequence or route."""

    code = "not_found"


class ClosedError(Error):
    """The node is draining or closed, or belongs to the process that forked this one."""

    code = "closed"


class DeviceFaultError(Error):
    """A GPU failed or stopped making progress. The transfer's blocks must not be reused."""

    code = "device_fault"


class InternalError(Error):
    """A bug in kvferry."""

    code = "internal"


_CLASSES = {kind.code: kind for kind in Error.__subclasses__()}


def _from_code(code: str, message: str) -> Error:
    return _CLASSES[code](message)
