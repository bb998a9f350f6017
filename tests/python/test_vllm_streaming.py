"""Push mode: the router calls both sides at once, and each prefill chunk moves while the next runs."""

import pytest
import torch

from kvferry import errors
from support import prompt_of

pytest.importorskip("vllm")

from vllm.v1.request import RequestStatus

from test_vllm_turns import HISTORY, NEXT, PROMPT, TURNS, turn
from vllm_engine import Engine
from vllm_model import POISON
from vllm_pair import BYTES_PER_TOKEN, FOR_REMOTE_DECODE

# Four chunks.
LONG = prompt_of(230)

# All that vllm-router keeps of the context side's answer.
ADDRESS = ("remote_engine_id", "remote_host", "remote_port", "tp_size")


class Router:
    def __init__(self, pair):
        self.pair = pair
        answer = pair.prefill("first", [1, 2, 3])
        assert answer["transfer_mode"] == "push"
        assert pair.decode("first", [1, 2, 3], answer) == 1
        self.address = {name: answer[name] for name in ADDRESS}

    def params(self, name):
        return self.address | {"do_remote_prefill": True, "remote_request_id": name}

    def send(self, name, prompt, tokens=1, earlier=FOR_REMOTE_DECODE, **options):
        """Returns the two sides' requests. Each front end adds a suffix of its own to the router's name."""
        context = self.pair.context.add(f"chatcmpl-{name}-0000000c", prompt, tokens, earlier)
        return context, self.pair.generation.add(f"chatcmpl-{name}-0000000d", prompt, 4, self.params(name), **options)

    def finish(self, request):
        return self.pair.finish(request.request_id, request.prompt_token_ids)

    def serve(self, name, prompt, **options):
        return self.finish(self.send(name, prompt, **options)[1])


@pytest.fixture
def push(make_pair):
    def make(layers="FF", context=None, generation=None):
        pair = make_pair(layers, {"transfer_mode": "push"} | (context or {}), generation)
        return pair, Router(pair)

    return make


def arrived(pair, request):
    """How many of the request's blocks on the generation side have been written, in a pool that was never reused."""
    (table,) = pair.generation.scheduler.kv_cache_manager.get_block_ids(request.request_id)
    caches = [cache.view(torch.int32) for cache in pair.generation.workers[0].caches.values()]
    return sum(all((cache[block] != POISON).all() for cache in caches) for block in table)


@pytest.mark.parametrize("path", ["auto", "tcp"])
def test_each_chunk_arrives_before_the_next_runs(push, path):
    pair, router = push(context={"asynchronous": False}, generation={"path": path})
    context, generation = router.send("long", LONG)
    for blocks in (4, 8, 12):
        pair.context.step()
        pair.run(lambda blocks=blocks: arrived(pair, generation) == blocks, [pair.generation])
        assert context.num_computed_tokens == 16 * blocks
    # The last block waits until vLLM can no longer take the others back.
    pair.context.step()
    pair.run(lambda: arrived(pair, generation) == 14, [pair.generation])
    assert generation.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    assert router.finish(generation) == 1
    pair.settle()
    assert pair.fetched_bytes()[1:] == [len(LONG) * BYTES_PER_TOKEN]


@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("FF", {"tp": 2, "order": "LBHNC"}, {"tp": 4, "block_size": 32, "path": "tcp"}),
        ("FF", {"block_size": 128, "kernel_block_size": 16}, {}),
        ("FF", {"block_size": 128}, {"asynchronous": False}),
        ("FFF", {"pp": 2}, {"tp": 2}),
        ("FFD", {}, {}),
        ("LL", {"tp": 2, "backend": "FLASHMLA"}, {"backend": "FLASHMLA"}),
        ("FF", {"backend": "CPU_ATTN", "order": "LBHNC"}, {"backend": "CPU_ATTN", "order": "LBHNC"}),
        ("MFW", {"tp": 2}, {}),
    ],
)
def test_the_generation_side_computes_only_the_last_prompt_token(push, layers, context, generation):
    pair, router = push(layers, context, generation)
    # Together, so that chunks end inside blocks.
    requests = [router.send(f"r{length}", prompt_of(length, seed=length))[1] for length in (1, 7, 65, 128, 193, 230)]
    assert [router.finish(request) for request in requests] == [1] * len(requests)
    pair.settle()
    assert not pair.failures()
    assert not pair.context.totals()["failures"]


def test_prefix_hits_on_either_side(push):
    pair, router = push()
    assert router.serve("short", LONG[:70]) == 1
    assert router.serve("long", LONG) == 1
    assert pair.fetched_bytes()[-1] == (len(LONG) - 64) * BYTES_PER_TOKEN
    pair.settle()


def test_the_context_side_may_run_first_or_generate_on(push):
    pair, router = push()
    context, generation = router.send("long", LONG, tokens=20)
    pair.run(context.is_finished, [pair.context])
    assert router.finish(generation) == 1
    pair.settle()


@pytest.mark.parametrize("by_transfer_id", [False, True])
def test_lists_and_samples(push, by_transfer_id):
    pair, router = push()
    prompts = [prompt_of(150, seed=seed) for seed in (1, 2)]
    for number, prompt in enumerate(prompts):
        # vLLM's front end numbers the transfer ids of a list.
        named = {"transfer_id": f"xfer-{number}"} if by_transfer_id else {}
        for sample in range(2):
            name = "other" if by_transfer_id else "call"
            pair.context.add(f"{sample}_cmpl-{name}-{number}-0000000c", prompt, 1, FOR_REMOTE_DECODE | named)
            pair.generation.add(f"{sample}_cmpl-call-{number}-0000000d", prompt, 4, router.params("call") | named)
    for number, prompt in enumerate(prompts):
        assert pair.finish(f"0_cmpl-call-{number}-0000000d", prompt) == 1
        assert pair.finish(f"1_cmpl-call-{number}-0000000d", prompt) <= 150 % 16
    pair.settle()
    assert not pair.failures()


def test_a_stream_is_good_only_for_its_own_prompt_and_salt(push):
    pair, router = push()
    assert router.serve("salted", LONG, cache_salt="another") == len(LONG)
    other = prompt_of(len(LONG), seed=1)
    pair.context.add("chatcmpl-prompt", prompt_of(len(LONG), seed=2), 1, FOR_REMOTE_DECODE)
    assert pair.decode("chatcmpl-prompt", other, router.params("prompt")) == len(LONG)
    assert pair.failures() == {"mismatch"}
    pair.settle()


def test_weights_that_change_between_two_chunks_fail_the_load(push):
    pair, router = push()
    _, generation = router.send("long", LONG)
    pair.context.step()
    pair.run(lambda: arrived(pair, generation), [pair.generation])
    pair.context.core.set_weight_version("2")
    assert router.finish(generation) == len(LONG)
    pair.settle()


@pytest.mark.parametrize("steps", [1, 4], ids=["first chunk", "last chunk"])
@pytest.mark.parametrize("event", ["abort", "preemption"])
def test_a_stream_that_loses_its_blocks_fails_the_load_at_once(push, steps, event):
    pair, router = push(generation={"timeout": 3600})
    context, generation = router.send("long", LONG)
    for _ in range(steps):
        pair.context.step()
    pair.run(lambda: arrived(pair, generation), [pair.generation])
    assert not context.is_finished()
    if event == "abort":
        pair.context.abort(context.request_id)
    else:
        assert pair.context.scheduler.reset_prefix_cache(reset_running_requests=True)
    assert router.finish(generation) == len(LONG)
    assert pair.failures() == {"cancelled"}
    pair.settle()
    assert router.serve("later", prompt_of(200, seed=1)) == 1


@pytest.mark.parametrize("steps", [0, 2])
def test_an_abort_on_the_generation_side_frees_both_sides(push, steps):
    pair, router = push(context={"tp": 2})
    _, generation = router.send("long", LONG)
    for _ in range(steps):
        pair.context.step()
        pair.generation.step()
    pair.generation.abort(generation.request_id)
    pair.run(lambda: pair.generation.idle, [pair.generation])
    pair.settle()
    assert pair.fetched_bytes()[1:] == []


def test_a_call_that_the_generation_side_rejects_is_released(push):
    pair, router = push()
    pair.context.add("chatcmpl-long-0000000c", LONG, 1, FOR_REMOTE_DECODE)
    pair.generation.add("stand-in", [0], 1, router.params("long"), abort_immediately=True)
    pair.generation.abort("stand-in")
    pair.settle()
    assert "chatcmpl-long-0000000c" in pair.context.results


def test_a_name_that_is_used_twice_costs_only_recomputing(push):
    pair, router = push()
    prompts = [prompt_of(200, seed=seed) for seed in range(3)]
    for number, prompt in enumerate(prompts):
        pair.context.add(f"chatcmpl-same-0000000{number}", prompt, 1, FOR_REMOTE_DECODE)
    pair.run(lambda: len(pair.context.results) == 4, [pair.context])
    computed = [pair.decode(f"chatcmpl-same-0000000{n}", each, router.params("same")) for n, each in enumerate(prompts)]
    assert computed == [1, 200, 200]
    pair.settle()


def test_a_context_side_that_never_gets_the_call_or_has_restarted_is_recomputed(push):
    pair, router = push(generation={"timeout": 1})
    assert pair.decode("chatcmpl-lost", prompt_of(50), router.params("lost")) == 50
    assert pair.failures() == {"timeout"}
    pair.context.close()
    pair.context = Engine("kv_producer", transfer_mode="push", lease=0.1)
    assert router.serve("stale", prompt_of(100, seed=1)) == 100
    pair.settle()


def test_a_made_up_address_or_name_loads_nothing(push, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "a secret of enough bytes")
    pair, router = push()
    engine = router.address["remote_engine_id"]
    spoilt = [{"remote_engine_id": value} for value in (None, 7, "", "||", "\ud800||", engine[:-1] + "x")]
    spoilt += [{"remote_request_id": value} for value in (None, "another", ["x"])]
    for index, change in enumerate(spoilt):
        assert pair.decode(f"chatcmpl-{index}", prompt_of(9, seed=index), router.params(str(index)) | change) == 9
    assert pair.generation.totals()["failures"] == [["fetch", "unauthenticated"]]


def test_a_later_turn_is_fetched_and_then_streamed(push):
    pair, router = push(context=TURNS | {"prefix_caching": False}, generation=TURNS)
    prompt = NEXT + prompt_of(120, seed=2)
    context, generation = router.send("next", prompt, earlier=turn(pair, "earlier", PROMPT))
    assert router.finish(generation) == 1
    assert pair.context.computed[context.request_id] == len(prompt) - len(HISTORY) + 1


def test_an_unknown_mode_is_refused():
    with pytest.raises((errors.Error, ValueError), match="transfer_mode"):
        Engine("kv_producer", transfer_mode="write")
