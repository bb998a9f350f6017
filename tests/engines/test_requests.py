"""Through the router, a pair answers as one server does. vLLM counts no loaded token as computed, not even the last."""

import contextlib

import pytest

from cluster import GENERATION_TOKENS, STEP_TOKENS, assert_same, moved, wait_for, worker_addresses
from engines import client
from engines.models import words
from engines.servers import has_gpu

COMPLETION = {"max_tokens": 16, "ignore_eos": True, "logprobs": 1}


@pytest.fixture
def prompt(request):
    """Prompts that no other test has put in a prefix cache."""
    return lambda length, seed=0: words(length, (request.node.name, length, seed))


def check(pair, alone, bodies, together=False):
    ask = client.at_once if together else lambda call, items: list(map(call, items))
    with pair.counting() as growth:
        answers = ask(lambda body: pair.ask(**body), bodies)
    assert_same(answers, ask(lambda body: client.ask(alone, **body), bodies))
    assert growth["failures"] == 0
    growth["fetches"] /= len(worker_addresses(pair.generation))
    return growth


def test_the_control(pairs, alone, prompt):
    """With no transfer, servers agree with each other, and with themselves after a prefix hit."""
    bodies = [COMPLETION | {"prompt": prompt(length)} for length in (17, 33, 65, 129, 161, 289)]
    expected = [client.ask(alone, **body) for body in bodies]
    for server in (alone, pairs["default"].context, pairs["default"].generation):
        assert_same([client.ask(server, **body) for body in bodies], expected)


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_completions_and_their_log_probabilities(pair, alone, prompt, stream):
    lengths = [2, 15, 16, 17, 31, 32, 33, 64, 65, 129, 300]
    growth = check(pair, alone, [COMPLETION | {"prompt": prompt(length), "stream": stream} for length in lengths])
    assert (growth["fetches"], growth["tokens moved"], growth["tokens computed"]) == (len(lengths), moved(*lengths), 0)


def test_the_cache_takes_the_expected_link(pairs, prompt):
    # vLLM's pool on a CPU is not memory that another process can map.
    for route, link in (("default", "cuda-ipc" if has_gpu() else "shared-memory"), ("tcp", "tcp")):
        pairs[route].ask(prompt=prompt(20), max_tokens=2)
        metric = pairs[route].generation.metric
        assert metric("kvferry_transfer_bytes_total", link=link) == metric("kvferry_transfer_bytes_total") > 0


@pytest.mark.parametrize("stream", [False, True], ids=["whole", "streamed"])
def test_chat(pair, alone, prompt, stream):
    messages = [{"role": "system", "content": prompt(20)}, {"role": "user", "content": prompt(70)}]
    growth = check(pair, alone, [COMPLETION | {"messages": messages, "logprobs": True, "stream": stream}])
    assert (growth["fetches"], growth["tokens computed"]) == (1, 0)


@pytest.mark.parametrize("kind", ["completion", "chat"])
def test_three_samples(pair, alone, prompt, kind):
    # The template adds three tokens.
    chat = {"messages": [{"role": "user", "content": prompt(197)}], "logprobs": True}
    body = COMPLETION | {"n": 3, "temperature": 1, "seed": 5} | (chat if kind == "chat" else {"prompt": prompt(200)})
    growth = check(pair, alone, [body])
    # The later samples find the prompt's whole blocks in the prefix cache.
    assert (growth["fetches"], growth["tokens moved"], growth["tokens computed"]) == (3, moved(200, 8, 8), 0)


@pytest.mark.parametrize("samples", [1, 2])
def test_several_prompts(pair, alone, prompt, samples):
    prompts = [prompt(length) for length in (10, 700, 50, 130, 33)]
    growth = check(pair, alone, [COMPLETION | {"prompt": prompts, "n": samples, "temperature": 1, "seed": 3}])
    assert (growth["fetches"], growth["tokens computed"]) == (len(prompts) * samples, 0)


def test_the_prompts_own_log_probabilities(pair, alone, prompt):
    """No cache holds these, so the generation server runs the prompt, and releases the offer."""
    body = {"prompt": prompt(40), "max_tokens": 4, "ignore_eos": True, "prompt_logprobs": 0}
    assert check(pair, alone, [body])["fetches"] == 0


def test_prefix_hits_move_only_the_tail(pair, alone, prompt):
    stem = prompt(640)
    growth = check(pair, alone, [COMPLETION | {"prompt": f"{stem} {prompt(tail)}"} for tail in (5, 70, 200)])
    assert growth["tokens moved"] == moved(640 + 5, 70, 200)


def test_chunked_prefill(pair, alone, prompt):
    lengths = [STEP_TOKENS + 1, 3 * STEP_TOKENS + 77]
    growth = check(pair, alone, [COMPLETION | {"prompt": prompt(length)} for length in lengths], together=True)
    assert growth["tokens moved"] == moved(*lengths)


def test_forty_at_once(pair, alone, prompt):
    lengths = [2 + index * 97 % 600 for index in range(40)]
    assert sum(lengths) > GENERATION_TOKENS
    bodies = [COMPLETION | {"prompt": prompt(length), "stream": length % 2 == 0} for length in lengths]
    growth = check(pair, alone, bodies, together=True)
    assert growth["fetches"] == 40
    assert growth["tokens moved"] == moved(*lengths)


def test_preemption(pair, alone, prompt):
    bodies = [COMPLETION | {"prompt": prompt(330, seed), "max_tokens": 300} for seed in range(16)]
    growth = check(pair, alone, bodies, together=True)
    assert growth["preemptions"] > 0
    assert growth["fetches"] == len(bodies)


def test_clients_that_disconnect(pair, alone, prompt):
    endless = {"max_tokens": 1000, "ignore_eos": True, "stream": True}
    with pair.counting() as growth, contextlib.ExitStack() as connections:
        # While they decode. Together they take most of the generation server's blocks.
        for seed in range(5):
            assert connections.enter_context(client.post(pair.router, prompt=prompt(1000, seed), **endless)).readline()
        # While it waits for blocks, with its offer pinned.
        connections.enter_context(client.post(pair.router, prompt=prompt(1800), **endless | {"max_tokens": 8}))
        wait_for(lambda: not pair.context.metric("kv_cache_usage_perc") or queued(pair.generation), "it to arrive")
        # While it still runs on the context server.
        offering = {"kv_transfer_params": {"do_remote_decode": True}}
        assert connections.enter_context(client.post(pair.context, prompt=prompt(50), **endless | offering)).readline()
    assert growth["fetches"] >= 5
    check(pair, alone, [COMPLETION | {"prompt": prompt(100)}])


def queued(server):
    return server.metric("num_requests_waiting") > 0


def test_a_request_that_the_generation_server_rejects(pair, prompt):
    body = {"prompt": [prompt(100), prompt(60)]}
    with pair.counting() as growth:
        params = pair.prefill(**body)
        with pytest.raises(RuntimeError, match="answered 400"):
            client.ask(pair.generation, **body, max_tokens=100_000, kv_transfer_params=params)
    assert growth["failures"] == 0
