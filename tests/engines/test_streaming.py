"""Push mode: vllm-router calls both sides at once, and each prefill chunk moves while the next runs."""

import contextlib
import statistics
import subprocess
import time
import uuid
from concurrent.futures import ThreadPoolExecutor

import pytest

from cluster import STEP_TOKENS, assert_same, moved
from engines import client
from engines.models import tokens, words
from engines.servers import free_port, has_gpu
from peers import namespace

LONG = 8 * STEP_TOKENS
COMPLETION = {"max_tokens": 8, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def port():
    return free_port()


@pytest.fixture(scope="module")
def push_pair(cluster, port):
    options = {"path": "tcp", "compression": "off", "flags": ["--max-model-len", LONG + 64]}
    pushing = {"transfer_mode": "push", "listen": f"127.0.0.1:{port}"}
    with (
        cluster.serve("push-context", "kv_producer", **options, **pushing) as context,
        cluster.serve("push-generation", "kv_consumer", **options) as generation,
    ):
        yield cluster.pair(context, generation)


def check(pair, bodies, together=False):
    with pair.counting() as growth:
        if together:
            answers = client.at_once(lambda body: pair.ask(**body), bodies)
        else:
            answers = [pair.ask(**body) for body in bodies]
    # Asked directly and under a new salt, a server does all the work.
    assert_same(answers, [client.ask(pair.generation, **body, cache_salt=uuid.uuid4().hex) for body in bodies])
    assert growth["failures"] == 0
    return growth


@pytest.mark.parametrize("together", [False, True], ids=["in-turn", "together"])
def test_completions_through_the_router(push_pair, together):
    lengths = [40, STEP_TOKENS + 1, 2, 2 * STEP_TOKENS, 1300]
    growth = check(
        push_pair, [COMPLETION | {"prompt": words(length, (length, together))} for length in lengths], together
    )
    assert (growth["fetches"], growth["tokens moved"], growth["tokens computed"]) == (len(lengths), moved(*lengths), 0)


def test_a_streamed_chat_and_a_list_through_the_router(push_pair):
    chat = {"messages": [{"role": "user", "content": words(700, "chat")}], "logprobs": True, "stream": True}
    growth = check(push_pair, [COMPLETION | chat, COMPLETION | {"prompt": [words(600, "a"), words(90, "b")]}])
    assert (growth["fetches"], growth["tokens computed"]) == (3, 0)


@contextlib.contextmanager
def limited(port, bytes_per_second):
    """Limits what leaves that port, on the loopback of the tests' own network namespace."""
    namespace.require_isolation()

    def tc(command):
        subprocess.run(["tc", *command.split()], check=True)

    tc("qdisc add dev lo root handle 1: htb")
    try:
        tc(f"class add dev lo parent 1: classid 1:1 htb rate {bytes_per_second:.0f}bps burst 128k quantum 65536")
        tc(f"filter add dev lo parent 1: protocol ip u32 match ip sport {port} 0xffff flowid 1:1")
        yield
    finally:
        tc("qdisc del dev lo root")


@pytest.mark.skipif(has_gpu(), reason="on a GPU this model's prefill is shorter than an HTTP call")
def test_little_is_left_to_move_after_the_last_chunk(push_pair, port):
    pair = push_pair

    def body():
        return {"prompt": tokens(LONG, uuid.uuid4()), "max_tokens": 1}

    def one_after_the_other():
        """The seconds of the prefill, and the seconds and bytes of the transfer."""

        def counters():
            names = ("kvferry_fetch_seconds_sum", "kvferry_transfer_bytes_total")
            return [pair.generation.metric(name) for name in names]

        call, before, began = body(), counters(), time.perf_counter()
        params = pair.prefill(**call)
        prefill = time.perf_counter() - began
        client.ask(pair.generation, **call, kv_transfer_params=params)
        return prefill, *(after - earlier for after, earlier in zip(counters(), before, strict=True))

    def left_after_the_prefill():
        """As the router calls them. From the context side's answer to the first token, which also takes a step."""

        def answered(server, **params):
            client.ask(server, **call, kv_transfer_params=params | {"transfer_id": name})
            return time.perf_counter()

        call, name = body(), uuid.uuid4().hex
        with ThreadPoolExecutor(1) as thread:
            first_token = thread.submit(answered, pair.generation, do_remote_prefill=True, remote_engine_id=engine)
            last_chunk = answered(pair.context, do_remote_decode=True)
            return first_token.result() - last_chunk

    params = pair.prefill(prompt="t7 t8")
    client.ask(pair.generation, prompt="t7 t8", max_tokens=1, kv_transfer_params=params)
    engine = params["remote_engine_id"]
    prefill, _, size = min(one_after_the_other() for _ in range(2))
    rate = size / (0.7 * prefill)
    with limited(port, rate), pair.counting() as growth:
        rounds = [(*one_after_the_other()[:2], left_after_the_prefill()) for _ in range(5)]
    prefill, whole, left = map(statistics.median, zip(*rounds, strict=True))
    print(f"{size / 1e6:.1f} MB at {rate / 1e6:.1f} MB/s: {prefill=:.3f} s, {whole=:.3f} s, {left=:.3f} s")
    assert (growth["fetches"], growth["tokens computed"], growth["failures"]) == (10, 0, 0)
    assert 0.9 * size / rate < whole < prefill
    assert left <= 0.35 * whole
