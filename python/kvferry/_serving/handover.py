"""The `kv_transfer_params` that a router carries from one side to the other.

They reach the engine through its public API, and name addresses to dial. With a secret they therefore carry a seal.
"""

import dataclasses
import hashlib
import hmac
import json
from dataclasses import dataclass, field
from typing import Any, TypeVar

from kvferry import _core
from kvferry._core import Ticket
from kvferry.errors import InvalidArgumentError, MismatchError, UnauthenticatedError

_TICKET, _TERMS, _SEAL = "kvferry_ticket", "kvferry_terms", "kvferry_seal"
_MOST_PREFIXES = 64


@dataclass(frozen=True)
class Terms:
    lease: float
    held_back: int  # The prompt's last tokens, which the context side did not compute.
    drafter: bool  # Whether the cache includes a drafter's.
    media: str  # A digest of the images and sounds, if there are any.

    # A call answers with one ticket. These are the [prompt, sample] whose offers follow from it by member_id().
    members: list[list[int]] = field(default_factory=list)
    # Whether the call's prompts that had not arrived yet have offers too.
    later_prompts: bool = False

    def __post_init__(self) -> None:
        numbers = [self.held_back, *(number for prompt, sample in self.members for number in (prompt, sample))]
        kinds = [type(term) for term in (self.lease, self.drafter, self.media, self.later_prompts)]
        if kinds != [float, bool, str, bool] or not all(type(n) is int and 0 <= n < 1 << 31 for n in numbers):
            raise ValueError("the terms are malformed")
        _core.to_seconds(self.lease)


@dataclass(frozen=True)
class HeldTurn:
    """What the generation side keeps of a finished request."""

    prefixes: list[list[Any]]  # The [tokens, mark] of each offer, whose id follows from the ticket's by prefix_id().

    def __post_init__(self) -> None:
        valid = (type(tokens) is int and 0 < tokens < 1 << 31 and type(mark) is str for tokens, mark in self.prefixes)
        if not 0 < len(self.prefixes) <= _MOST_PREFIXES or not all(valid):
            raise ValueError("the prefixes are malformed")


_Sealed = TypeVar("_Sealed", bound=Terms | HeldTurn)


def prefix_id(turn: str, tokens: int) -> str:
    return f"{turn}:{tokens}"


def member_id(first: str, prompt: int, sample: int) -> str:
    """The transfer id for one sample of one prompt, from that of the call's first."""
    return first + (f".{prompt}" if prompt else "") + (f"-{sample}" if sample else "")


def pushed_id(name: object) -> str:
    """The transfer id of a call's first prompt, from the name by which the router calls both sides."""
    return hashlib.sha256(json.dumps(name, default=repr).encode()).hexdigest()[:32]


def pushing_engine(params: dict[str, Any]) -> dict[str, Any] | None:
    """The sealed parameters that stand for a context engine, if a router in push mode has sent no others."""
    engine = params.get("remote_engine_id")
    if _TICKET in params or not isinstance(engine, str):
        return None
    texts = engine.split("|")
    return dict(zip((_TICKET, _TERMS, _SEAL), texts, strict=True)) if len(texts) == 3 else None


def has_ticket(params: dict[str, Any]) -> bool:
    return _TICKET in params


def ticket_in(params: dict[str, Any]) -> Ticket:
    """Not to be dialled until Seals.open() has accepted the parameters. Raises InvalidArgumentError."""
    try:
        return Ticket.parse(params[_TICKET])
    except (KeyError, TypeError, ValueError, RuntimeError):
        raise InvalidArgumentError("it has no valid kvferry ticket") from None


class Seals:
    def __init__(self) -> None:
        # Stretched, since a client may see a seal and could then try secrets at leisure.
        self._keys = [
            hashlib.pbkdf2_hmac("sha256", secret, b"kvferry vllm seal", 100_000)
            for secret in _core.secrets_from_environment()
        ]

    def close(self, ticket: Ticket, terms: Terms) -> dict[str, Any]:
        return {"do_remote_prefill": True, "do_remote_decode": False} | self._sealed(ticket, terms)

    def close_push(self, ticket: Ticket, terms: Terms) -> dict[str, Any]:
        # Such a router keeps only NixlConnector's address of the engine, and gives it to the requests that follow.
        any_call = dataclasses.replace(terms, media="", later_prompts=True)
        engine = "|".join(self._sealed(Ticket("engine", 1, ticket.ranks), any_call).values())
        return self.close(ticket, terms) | _nixl_address(ticket) | {"transfer_mode": "push", "remote_engine_id": engine}

    def close_turn(self, ticket: Ticket, turn: HeldTurn) -> dict[str, Any]:
        params = {"do_remote_prefill": False, "do_remote_decode": True} | self._sealed(ticket, turn)
        # Only for routers, which tell by NixlConnector's fields that something is held.
        return params | _nixl_address(ticket) | {"remote_block_ids": [[0]], "remote_num_tokens": ticket.tokens}

    def _sealed(self, ticket: Ticket, terms: Terms | HeldTurn) -> dict[str, Any]:
        # All texts, which survive routers that hold every number as a float.
        texts = str(ticket), json.dumps(dataclasses.asdict(terms), separators=(",", ":"))
        # One for each secret, so that the two sides need only one in common while it is rotated.
        return {_TICKET: texts[0], _TERMS: texts[1], _SEAL: " ".join(self._seals(*texts))}

    def open(self, params: dict[str, Any], kind: type[_Sealed]) -> _Sealed:
        """Raises the error that the request's load is to fail with."""
        if _TERMS not in params:
            raise MismatchError("the ticket is from kvferry 0.1.0's connector: upgrade kvferry on the context side")
        given = str(params.get(_SEAL)).encode(errors="replace").split()[:16]
        expected = [seal.encode() for seal in self._seals(params[_TICKET], str(params[_TERMS]))]
        if expected and not any(hmac.compare_digest(ours, theirs) for ours in expected for theirs in given):
            raise UnauthenticatedError(
                "the ticket was not sealed with this engine's secret. Unless a client made it up, give both sides the "
                "same KVFERRY_SECRET or KVFERRY_SECRET_FILE"
            )
        try:
            given_terms = json.loads(params[_TERMS])
            # A later release may add terms.
            return kind(**{term.name: given_terms[term.name] for term in dataclasses.fields(kind)})
        except (KeyError, TypeError, ValueError, OverflowError, RecursionError):
            raise InvalidArgumentError(
                "the router changed kv_transfer_params: it must pass them on as they are"
            ) from None

    def _seals(self, ticket: str, terms: str) -> list[str]:
        message = json.dumps([ticket, terms]).encode()
        return [hmac.digest(key, message, "sha256").hex() for key in self._keys]


def _nixl_address(ticket: Ticket) -> dict[str, Any]:
    first = ticket.ranks[0]
    host, _, port = first.address.rpartition(":")
    names = {"remote_engine_id": f"{first.incarnation:x}", "remote_request_id": ticket.id}
    return names | {"remote_host": host, "remote_port": int(port), "tp_size": first.topology.tp}
