"""A real SGLang pair behind SGLang's router gives one server's tokens and log-probabilities."""

import contextlib
import subprocess
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from cluster import wait_for
from engines import client
from peers import namespace
from sglang_cluster import (
    BYTES_PER_TOKEN,
    CHUNK_TOKENS,
    Servers,
    assert_same,
    counting,
    needs_sglang,
    post,
    tokens,
    wait_until_idle,
    words,
)

pytestmark = needs_sglang

SHORT = {"max_tokens": 6, "ignore_eos": True}
LINK_BITS_PER_SECOND = 160_000_000

# It outlasts every wait, so no page can come back by expiring.
LEASE = {"lease": 3000, "max_lease": 3000}

# The prefix that the context server has cached then moves only after its forward pass, with the prompt's last chunk.
SEND_PREFIX_LATE = {"SGLANG_DISAGG_PREFILL_EARLY_SEND_CACHED_PREFIX": "0"}


@pytest.fixture(scope="module")
def rig(pytestconfig):
    """The context server has pages of one token. `paged` has pages of 16, a prefix cache, and TCP."""
    with Servers(pytestconfig, "sglang") as servers:
        rig = SimpleNamespace(servers=servers, alone=servers.sglang("alone"))
        rig.context = servers.sglang("context", "prefill", options=LEASE, variables=SEND_PREFIX_LATE)
        flags = ["--page-size", 16, "--disaggregation-decode-enable-radix-cache"]
        rig.generation = {
            "default": servers.sglang("generation", "decode", overlap=True),
            "paged": servers.sglang("paged", "decode", *flags, options={"path": "tcp", "compression": "off"}),
        }
        rig.router = {name: servers.front(rig.context, server) for name, server in rig.generation.items()}
        rig.alone.wait_until_ready()
        yield rig


def check(rig, pair, bodies):
    with counting(rig.generation[pair]) as growth:
        answers = client.at_once(lambda body: client.ask(rig.router[pair], **body), bodies)
    assert_same(answers, client.at_once(lambda body: client.ask(rig.alone, **body), bodies))
    assert (growth["fetches"], growth["failures"]) == (len(bodies), 0)
    return growth


@pytest.mark.parametrize("pair", ["default", "paged"])
@pytest.mark.parametrize("stream", [False, True])
def test_chat(rig, pair, stream):
    messages = [{"role": "user", "content": "What is the capital of France?"}]
    check(rig, pair, [{"messages": messages, "max_tokens": 8, "stream": stream, "logprobs": True, "top_logprobs": 2}])


@pytest.mark.parametrize("pair", ["default", "paged"])
def test_chunked_prefill(rig, pair):
    length = 3 * CHUNK_TOKENS + 7
    assert check(rig, pair, [{"prompt": words(length, pair), "logprobs": 1, **SHORT}])["moved"] == length


def test_prefix_hits(rig):
    shared = words(70, "shared")
    assert check(rig, "paged", [{"prompt": shared + " one" * 9, **SHORT}])["moved"] == 79
    growth = check(rig, "paged", [{"prompt": shared + " two" * 12, **SHORT}])
    assert (growth["skipped"], growth["moved"]) == (64, 18)
    # Only the context server has this one's prefix.
    assert check(rig, "default", [{"prompt": shared + " three" * 5, **SHORT}])["moved"] == 75


@pytest.mark.parametrize("pair", ["default", "paged"])
def test_twenty_at_once(rig, pair):
    lengths = range(1, 41, 2)
    growth = check(rig, pair, [{"prompt": words(length, (pair, length)), **SHORT} for length in lengths])
    assert growth["moved"] + growth["skipped"] == sum(lengths)


@contextlib.contextmanager
def mid_prefill(rig, room):
    """Gives the generation server's answer, once the first of a long prompt's chunks has run."""
    body = {"input_ids": tokens(10 * CHUNK_TOKENS, room), "rid": str(room), "sampling_params": {"max_new_tokens": 4}}
    body |= {"bootstrap_host": "127.0.0.1", "bootstrap_port": rig.context.bootstrap_port, "bootstrap_room": room}
    chunks = rig.context.log.read_text().count("Prefill batch")
    with ThreadPoolExecutor() as threads:
        threads.submit(post, rig.context, "/generate", **body)
        answer = threads.submit(post, rig.generation["default"], "/generate", **body)
        wait_for(lambda: rig.context.log.read_text().count("Prefill batch") > chunks, "the first chunk")
        yield answer


@pytest.mark.parametrize("side", ["context", "generation"])
def test_an_abort_frees_both_sides(rig, side):
    generation, room = rig.generation["default"], len(side)
    with counting(generation) as growth, mid_prefill(rig, room):
        post(rig.context if side == "context" else generation, "/abort_request", rid=str(room))
    assert (growth["fetches"], growth["failures"]) == (0, 1)
    wait_until_idle(rig.context)
    wait_until_idle(generation)
    check(rig, "default", [{"prompt": words(20, side), **SHORT}])


@contextlib.contextmanager
def limited_link():
    try:
        namespace.require_isolation()
    except namespace.NotIsolatedError:
        pytest.skip("limits loopback, and so runs only under engines.isolated")
    rate = ["rate", f"{LINK_BITS_PER_SECOND}bit", "burst", "128kb", "limit", "32mb"]
    subprocess.run(["tc", "qdisc", "add", "dev", "lo", "root", "tbf", *rate], check=True)
    try:
        yield
    finally:
        subprocess.run(["tc", "qdisc", "del", "dev", "lo", "root"], check=True)


def test_chunks_move_while_the_next_are_computed(rig):
    length = 8 * CHUNK_TOKENS
    body = {"prompt": words(length, "streamed"), **SHORT}

    def left_after_the_last_chunk():
        wait_until_idle(rig.generation["paged"])
        before = rig.context.metric("kv_transfer_latency_ms_sum")
        assert check(rig, "paged", [body])["moved"] == length
        return (rig.context.metric("kv_transfer_latency_ms_sum") - before) / 1e3

    with limited_link():
        left = left_after_the_last_chunk()
        # Now the context server has the prompt in its prefix cache, and sends all of it as one chunk.
        unstreamed = left_after_the_last_chunk()
    print(f"{left:.3f} s were left after the last chunk, and the unstreamed transfer took {unstreamed:.3f} s")
    on_the_link = length * BYTES_PER_TOKEN * 8 / LINK_BITS_PER_SECOND
    assert 0.9 * on_the_link < unstreamed < 2 * on_the_link
    assert on_the_link / 16 < left <= 0.35 * unstreamed


def test_a_context_server_is_killed_and_restarted(rig):
    generation = rig.generation["default"]
    with counting(generation) as growth, mid_prefill(rig, 100) as answer:
        rig.context.kill()
        assert answer.result() is None
    assert (growth["fetches"], growth["failures"]) == (0, 1)
    wait_until_idle(generation)

    ports = rig.context.port, rig.context.bootstrap_port
    rig.context = rig.servers.sglang("context", "prefill", options=LEASE, ports=ports, overlap=True)
    rig.context.wait_until_ready()
    for pair in rig.generation:
        check(rig, pair, [{"prompt": words(2 * CHUNK_TOKENS + 3, ("restarted", pair)), **SHORT}])
    # This server sends a prefix that it has cached before its forward pass, as SGLang does by default.
    cached = words(2 * CHUNK_TOKENS + 3, ("restarted", "default"))
    assert check(rig, "paged", [{"prompt": cached + " one", **SHORT}])["moved"] == 2 * CHUNK_TOKENS + 4
