"""Real SGLang servers of SmolLM2-135M-Instruct, and what their tests share."""

import contextlib
import itertools
import json
import os
import random
import secrets
import urllib.request
from pathlib import Path

import pytest

from cluster import wait_for
from engines.servers import http
from engines.sglang_servers import PYTHON, Sglang, SglangRouter

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
BYTES_PER_TOKEN = 30 * 2 * 3 * 64 * 4
CHUNK_TOKENS = 64

# A server takes live updates only if it was started with such a key.
ADMIN_KEY = secrets.token_hex(16)

_ONE_TOKEN_WORDS = "the a sea boat wind rain north south island people car water light day night old new red and with"

needs_sglang = pytest.mark.skipif(not PYTHON, reason="needs SGLang here, or its Python in KVFERRY_SGLANG_PYTHON")


def tokens(length, seed):
    return random.Random(str(seed)).choices(range(1000, 20000), k=length)


def words(length, seed):
    """A prompt of that many tokens. SGLang's router takes no token ids."""
    return "".join(f" {word}" for word in random.Random(str(seed)).choices(_ONE_TOKEN_WORDS.split(), k=length))


class Servers(contextlib.ExitStack):
    def __init__(self, pytestconfig, name):
        super().__init__()
        os.environ.setdefault("KVFERRY_SECRET", secrets.token_hex(32))
        self.folder = Path(pytestconfig.getoption("--server-logs")).resolve() / name
        self._numbers = itertools.count(1)

    def log(self, name):
        return self.folder / f"{next(self._numbers)}-{name}.log"

    def sglang(self, name, mode=None, *flags, model=MODEL, **options):
        flags = ["--chunked-prefill-size", CHUNK_TOKENS, "--max-running-requests", 16, *flags]
        return self.enter_context(Sglang(model, self.log(name), mode, flags=flags, **options))

    def front(self, context, generation, kind=SglangRouter):
        context.wait_until_ready()
        generation.wait_until_ready()
        router = self.enter_context(kind(context, generation, self.log("router")))
        router.wait_until_ready()
        return router


@contextlib.contextmanager
def counting(generation):
    """Gives the growth of an SGLang server's counters."""

    def read():
        return {
            "fetches": generation.metric("kvferry_transfers_succeeded_total", kind="fetch"),
            "moved": generation.metric("kvferry_transfer_bytes_total", kind="fetch") / BYTES_PER_TOKEN,
            "skipped": generation.metric("kvferry_transfer_skipped_bytes_total") / BYTES_PER_TOKEN,
            "seconds": generation.metric("kvferry_fetch_seconds_sum"),
            "failures": generation.metric("kvferry_transfers_failed_total"),
        }

    before, growth = read(), {}
    yield growth
    growth |= {name: value - before[name] for name, value in read().items()}


def post(server, route, **body):
    """The answer, or None if the call fails."""
    request = urllib.request.Request(
        server.url + route,
        json.dumps(body).encode(),
        {"Content-Type": "application/json", "Authorization": f"Bearer {ADMIN_KEY}"},
    )
    with contextlib.suppress(OSError), http.open(request, timeout=300) as answer:
        return answer.read()


def wait_until_idle(server):
    """SGLang flushes its cache only if no request holds a page."""
    wait_for(lambda: post(server, "/flush_cache"), f"the pages of {server.log.name}")


def assert_same(answers, expected):
    """A CPU's sums differ in their last bits with the batch."""
    for answer, reference in zip(answers, expected, strict=True):
        for ours, theirs in zip(answer.choices, reference.choices, strict=True):
            assert ours.text
            assert ours.text == theirs.text
            assert ours.logprobs == pytest.approx(theirs.logprobs, abs=1e-3)
