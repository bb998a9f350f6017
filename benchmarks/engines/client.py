"""Just enough of the OpenAI API."""

import json
import time
import urllib.error
import urllib.request
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from http.client import HTTPResponse
from typing import Any, TypeVar

from engines.servers import MODEL_NAME, Server, http

_Item = TypeVar("_Item")
_PATIENCE_SECONDS = 600


@dataclass
class Choice:
    text: str = ""
    logprobs: list[float] = field(default_factory=list)


@dataclass
class Answer:
    choices: list[Choice]
    first_token_seconds: float
    transfer_params: dict[str, Any] | None


def post(server: Server, **body: Any) -> HTTPResponse:
    """A chat if it has `messages`, and otherwise a completion. Greedy by default."""
    route = "chat/completions" if "messages" in body else "completions"
    data = json.dumps({"model": MODEL_NAME, "temperature": 0} | body).encode()
    request = urllib.request.Request(f"{server.url}/v1/{route}", data, {"Content-Type": "application/json"})
    try:
        response: HTTPResponse = http.open(request, timeout=_PATIENCE_SECONDS)
    except urllib.error.HTTPError as error:
        raise RuntimeError(f"{request.full_url} answered {error.code}: {error.read().decode()}") from None
    return response


def ask(server: Server, **body: Any) -> Answer:
    began = time.perf_counter()
    first, params = None, None
    choices: defaultdict[int, Choice] = defaultdict(Choice)
    with post(server, **body) as response:
        events = (line[6:] for line in response if line.startswith(b"data: {"))
        for part in map(json.loads, events if body.get("stream") else [response.read()]):
            if "error" in part:
                raise RuntimeError(f"{server.url} answered {part['error']}")
            params = part.get("kv_transfer_params")
            for given in part["choices"]:
                choice = choices[given["index"]]
                choice.text += (
                    given.get("text") or (given.get("delta") or given.get("message") or {}).get("content") or ""
                )
                logprobs = given.get("logprobs") or {}
                values = logprobs.get("token_logprobs") or [token["logprob"] for token in logprobs.get("content") or ()]
                # They have 32 bits. The router parses and prints them as 64, not always to the last digit.
                choice.logprobs += array("f", values)
                # A chat's first event has only the role, but it too waits for the first token.
                first = first or time.perf_counter() - began
    if first is None:
        raise RuntimeError(f"{server.url} answered with no choices")
    return Answer([choices[index] for index in sorted(choices)], first, params)


def at_once(call: Callable[[_Item], Answer], items: Iterable[_Item]) -> list[Answer]:
    items = list(items)
    with ThreadPoolExecutor(len(items)) as threads:
        return list(threads.map(call, items))
