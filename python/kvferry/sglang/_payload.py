"""A request's row of SGLang's first-token buffers, as a transfer's payload."""

import base64
import json

import torch

from kvferry.errors import MismatchError, ProtocolError

_ROOM = "bootstrap_room"


class FirstTokens:
    def __init__(self, buffers: dict[str, torch.Tensor]) -> None:
        self._rooms = buffers[_ROOM]
        self._buffers = {name: rows for name, rows in buffers.items() if name != _ROOM}

    def read(self, row: int) -> bytes:
        rows = {name: rows[row].cpu().view(torch.uint8).numpy().tobytes() for name, rows in self._buffers.items()}
        return json.dumps({name: base64.b64encode(data).decode() for name, data in rows.items()}).encode()

    def write(self, row: int, room: int, payload: bytes) -> None:
        try:
            given = {name: base64.b64decode(text) for name, text in json.loads(payload).items()}
        except (AttributeError, TypeError, ValueError):
            raise ProtocolError("the payload is not the first token of an SGLang server") from None
        for name, rows in self._buffers.items():
            theirs, ours = len(given.get(name, b"")), rows[row].nbytes
            if theirs != ours:
                raise MismatchError(
                    f"SGLang's buffer {name} has {theirs} bytes a request on the context side and {ours} here: "
                    "give both the same --disaggregation options and SGLANG_ variables"
                )
            rows[row].view(torch.uint8).copy_(torch.frombuffer(bytearray(given[name]), dtype=torch.uint8))
        self._mark_written(row, room)

    def write_token(self, row: int, room: int, token: int) -> None:
        """For a prompt that ran in another engine."""
        for rows in self._buffers.values():
            rows[row] = 0
        self._buffers["output_ids"][row, 0] = token
        self._mark_written(row, room)

    def _mark_written(self, row: int, room: int) -> None:
        self._rooms[row, 0] = room
