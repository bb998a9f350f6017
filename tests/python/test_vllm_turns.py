"""Later turns: the context side fetches the last turn's prompt and answer from the generation side."""

import json

import pytest

import kvferry
from kvferry import errors
from support import prompt_of

pytest.importorskip("vllm")

from vllm.lora.request import LoRARequest
from vllm.v1.core.sched.interface import PauseState

from kvferry.vllm import _claims, _inputs
from test_vllm_identity import image, write_adapter
from vllm_engine import Engine, model_config, write_checkpoint
from vllm_model import expected_output
from vllm_pair import BYTES_PER_TOKEN

TURNS = {"bidirectional_kv_xfer": True, "kv_recompute_threshold": 0}
PROMPT, ANSWER_TOKENS = prompt_of(50), 41
HISTORY = PROMPT + expected_output(PROMPT, ANSWER_TOKENS)
NEXT = HISTORY + prompt_of(20, seed=1)

# The answer's last token has no cache.
HELD = len(HISTORY) - 1


@pytest.fixture
def chat(make_pair):
    """By default the context side has no prefix cache, as if each turn went to another node."""

    def make(layers="FF", context=None, generation=None):
        return make_pair(layers, TURNS | {"prefix_caching": False} | (context or {}), TURNS | (generation or {}))

    return make


def turn(pair, name, prompt, earlier=None, tokens=ANSWER_TOKENS, **options):
    """Returns the parameters for the next turn."""
    assert pair.decode(name, prompt, pair.prefill(name, prompt, earlier, **options), tokens, **options) == 1
    return pair.generation.results[name].kv_transfer_params


def reused(pair, earlier, prompt=NEXT, name="next", **options):
    """The tokens that the context side did not compute. The stand-in model checks the bytes of each."""
    params = pair.prefill(name, prompt, earlier, **options)
    pair.generation.add(f"{name}-rejected", [0], 1, params, abort_immediately=True)
    pair.generation.abort(f"{name}-rejected")
    return pair.context.requests[f"context-{name}"].num_prompt_tokens - pair.context.computed[f"context-{name}"]


def context_failures(pair):
    return [code for _, code in pair.context.totals()["failures"]]


def held(pair):
    return [name for name, request in pair.generation.scheduler.requests.items() if request.is_finished()]


@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("FF", {"prefix_caching": True}, {}),
        ("FF", {"tp": 2, "asynchronous": False}, {"tp": 4, "block_size": 32, "asynchronous": False, "path": "tcp"}),
        ("FFF", {"pp": 2}, {"tp": 8, "block_size": 32, "kernel_block_size": 16}),
        ("LL", {"backend": "FLASHMLA"}, {"tp": 2, "backend": "FLASHMLA"}),
        ("WWF", {"prefix_caching": True}, {"tp": 2, "block_size": 32}),
        ("FF", {"backend": "CPU_ATTN", "order": "LBHNC"}, {"backend": "CPU_ATTN", "order": "LBHNC"}),
    ],
)
def test_the_context_side_computes_only_each_turns_new_tokens(chat, layers, context, generation):
    pair = chat(layers, context, generation)
    history, earlier = [], None
    for number in range(3):
        prompt = history + prompt_of(30, seed=number)
        earlier = turn(pair, f"turn{number}", prompt, earlier)
        # With windows the context side leaves out the prompt's last token.
        assert pair.context.computed[f"context-turn{number}"] == 30 + bool(history) - ("W" in layers)
        history = prompt + expected_output(prompt, ANSWER_TOKENS)
    pair.run(lambda: held(pair) == ["turn2"])
    assert not pair.failures()
    assert not context_failures(pair)


@pytest.mark.parametrize("asynchronous", [False, True])
def test_an_answer_that_ends_with_a_stop_token_is_held(chat, asynchronous):
    pair = chat("WF", generation={"asynchronous": asynchronous})
    request = pair.generation.add("first", PROMPT, 100, pair.prefill("first", PROMPT), stop=[HISTORY[-1]])
    pair.run(lambda: "first" in pair.generation.results)
    assert list(request.all_token_ids) == HISTORY
    assert reused(pair, pair.generation.results["first"].kv_transfer_params) == HELD
    pair.settle()


def test_what_the_context_side_has_cached_does_not_move(chat):
    pair = chat(context={"prefix_caching": True})
    assert reused(pair, turn(pair, "first", PROMPT)) == HELD
    assert [row[1] for row in pair.context.totals()["fetches"]] == [(HELD - 48) * BYTES_PER_TOKEN]


def test_a_prompt_that_leaves_the_held_tokens_reuses_only_what_comes_before(chat):
    pair = chat()
    for changed, expected in [(90, 90), (89, 86), (72, 70), (50, 50), (47, 42), (30, 25), (3, 0)]:
        prompt = [*NEXT[:changed], NEXT[changed] + 1, *NEXT[changed + 1 :]]
        assert reused(pair, turn(pair, f"first{changed}", PROMPT), prompt, f"next{changed}") == expected
        pair.settle()
    # The same question again.
    assert reused(pair, turn(pair, "first", PROMPT), PROMPT) == 42
    pair.settle()
    assert not context_failures(pair)


def test_a_few_tokens_are_computed_rather_than_fetched(chat):
    pair = chat(context={"kv_recompute_threshold": HELD + 1})
    assert reused(pair, turn(pair, "first", PROMPT)) == 0
    pair.settle()


@pytest.mark.parametrize("marks_lie", [False, True])
def test_another_tenant_adapter_image_or_version_reuses_nothing(chat, tmp_path, monkeypatch, marks_lie):
    """Marks that always match leave it to the sender's own check."""
    if marks_lie:
        monkeypatch.setattr(_inputs.Prefix, "mark", lambda *_: "")
    pair = chat()
    pair.context.allow_images()
    pair.generation.allow_images()
    ours, other = ({"lora_request": LoRARequest("a", n, write_adapter(tmp_path / str(n), n))} for n in (1, 2))
    inputs = [({"cache_salt": "a"}, {"cache_salt": "b"}), (ours, other), (image("cat"), image("dog"))]
    for number, (first, second) in enumerate(inputs):
        for case, (before, after) in enumerate([(first, first), (first, second), (first, {}), ({}, first)]):
            name = f"{number}.{case}"
            earlier = turn(pair, f"first{name}", PROMPT, **before)
            assert reused(pair, earlier, name=f"next{name}", **after) == (HELD if before is after else 0)
    assert reused(pair, turn(pair, "tokens", PROMPT), [NEXT[0] + 1, *NEXT[1:]], "other tokens") == 0
    earlier = turn(pair, "first", PROMPT)
    for engine in (pair.context, pair.generation):
        engine.core.set_weight_version("2")
    assert reused(pair, earlier) == 0
    pair.settle()
    assert context_failures(pair) == ["mismatch"] * 11 * marks_lie


def test_a_new_image_keeps_the_turns_before_it_and_no_prefix_ends_inside_one(chat):
    pair = chat()
    pair.context.allow_images()
    pair.generation.allow_images()
    assert reused(pair, turn(pair, "text", PROMPT), **image("cat", offset=95)) == HELD
    earlier = turn(pair, "cat", PROMPT, **image("cat", offset=40))
    assert reused(pair, earlier, PROMPT, "again", **image("cat", offset=40)) == 37


def test_other_weights_are_refused(chat, tmp_path):
    earlier = turn(pair := chat(), "first", PROMPT)
    pair.context.close()
    pair.context = Engine("kv_producer", model=model_config(write_checkpoint(tmp_path, weights=1)), **TURNS)
    assert reused(pair, earlier) == 0
    assert context_failures(pair) == ["mismatch"]


def test_an_answer_is_not_held_if_it_was_aborted_or_the_weights_changed_under_it(chat):
    pair = chat()
    for name in ("aborted", "changed"):
        request = pair.generation.add(name, PROMPT, 30, pair.prefill(name, PROMPT))
        pair.run(lambda request=request: request.num_output_tokens)
    pair.generation.abort("aborted")
    pair.generation.core.set_weight_version("2")
    pair.settle()
    assert pair.generation.results["changed"].kv_transfer_params is None


def test_a_drafter_on_the_generation_side_stays_there(chat):
    pair = chat(generation={"layers": "FFD", "advertise": "127.0.0.1"})
    pair.generation.model.undrafted_tokens = len(PROMPT) - 1
    request = pair.generation.add("first", PROMPT, 1, pair.prefill("first", PROMPT))
    pair.run(request.is_finished)
    assert reused(pair, pair.generation.results["first"].kv_transfer_params) == len(PROMPT)
    pair.settle()


def test_the_samples_of_a_call_share_one_fetch(chat):
    pair = chat(context={"prefix_caching": True})
    earlier = turn(pair, "first", PROMPT)
    names = ["0_chatcmpl-next", "1_chatcmpl-next"]
    for name in names:
        pair.context.add(name, NEXT, 1, earlier)
    pair.run(lambda: all(name in pair.context.results for name in names))
    assert pair.context.computed[names[0]] == len(NEXT) - HELD
    assert pair.context.computed[names[1]] <= len(NEXT) - 80
    assert not context_failures(pair)


def test_a_turn_that_is_gone_is_recomputed(chat, monkeypatch):
    pair = chat(generation={"tp": 2})
    earlier = turn(pair, "first", PROMPT)
    assert reused(pair, earlier) == HELD
    pair.settle()
    assert reused(pair, earlier, name="twice") == 0

    def recomputes(name):
        pair.context.add(name, NEXT, 1, earlier)
        pair.run(lambda: name in pair.context.results, [pair.context])
        return pair.context.computed[name] == len(NEXT)

    # The generation side steps no more, so its offers never come.
    earlier = turn(pair, "stalled", PROMPT)
    with monkeypatch.context() as patch:
        patch.setattr(_claims, "_TURN_SECONDS", 0.05)
        assert recomputes("stalled")
    pair.generation.workers[1].connector.shutdown()
    assert recomputes("dead")
    assert context_failures(pair)[:2] == ["offer_ended", "timeout"]


def test_new_weights_on_the_context_side_void_a_turn_that_it_has_yet_to_fetch(chat):
    pair = chat()
    pair.context.add("next", NEXT, 1, turn(pair, "first", PROMPT))
    pair.context.core.set_weight_version("2")
    pair.run(lambda: "next" in pair.context.results and not held(pair))
    assert pair.context.computed["next"] == len(NEXT)


def test_a_turn_expires(chat):
    pair = chat(generation={"decoder_kv_blocks_ttl": "50ms"})
    earlier = turn(pair, "first", PROMPT)
    pair.settle()
    assert not pair.failures()
    assert reused(pair, earlier) == 0


def test_an_abort_on_the_context_side_frees_the_turn(chat):
    pair = chat()
    for steps in (0, 1):
        pair.context.add(f"aborted{steps}", NEXT, 1, turn(pair, f"first{steps}", PROMPT))
        for _ in range(steps):
            pair.context.step()
        pair.context.abort(f"aborted{steps}")
        pair.settle()
    assert not pair.failures()


def test_held_blocks_are_bounded_and_the_oldest_go_first(chat):
    # Each turn has 6 blocks.
    pair = chat(generation={"held_fraction": 13 / 128})
    for number in range(4):
        turn(pair, f"turn{number}", prompt_of(50, seed=number))
    assert turn(pair, "too long", prompt_of(200, seed=9)) is None
    pair.run(lambda: held(pair) == ["turn2", "turn3"])


@pytest.mark.parametrize(("prompt", "tokens"), [(200, 4), (20, 180)], ids=["to start", "to go on"])
def test_held_blocks_give_way_to_a_request_that_needs_room(chat, prompt, tokens):
    pair = chat(generation={"blocks": 21, "held_fraction": 1})
    oldest = turn(pair, "oldest", PROMPT)
    turn(pair, "newer", prompt_of(50, seed=5))
    pair.decode("needy", prompt_of(prompt, seed=6), None, tokens)
    assert held(pair) == ["newer"]
    assert pair.generation.requests["needy"].num_preemptions == 0
    assert reused(pair, oldest) == 0


@pytest.mark.parametrize("state", [PauseState.PAUSED_NEW, PauseState.PAUSED_ALL])
def test_a_pause_gives_every_block_back(chat, state):
    pair = chat()
    turn(pair, "first", PROMPT)
    pair.generation.scheduler.set_pause_state(state)
    pair.settle()
    assert pair.generation.scheduler.reset_prefix_cache()
    pair.generation.scheduler.set_pause_state(PauseState.UNPAUSED)
    assert reused(pair, turn(pair, "resumed", PROMPT)) == HELD


def test_parameters_from_a_client_cannot_stop_the_engine(chat):
    pair = chat()
    good = turn(pair, "first", PROMPT)
    prefixes = [None, 7, [], [[1]], [[0, ""]], [[10**400, ""]], [["1", ""]], [[1, None]], [[1, ""]] * 65]
    spoilt = [{"kvferry_terms": json.dumps({"prefixes": value})} for value in prefixes]
    ranks = kvferry.Ticket.parse(good["kvferry_ticket"]).ranks
    spoilt += [{"kvferry_ticket": value} for value in (None, "", str(kvferry.Ticket("x" * 256, 9, ranks)))]
    for index, change in enumerate(spoilt):
        assert reused(pair, good | change, name=f"bad{index}") == 0
    assert reused(pair, good) == HELD


def test_with_a_secret_the_parameters_are_sealed(chat, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "a secret of enough bytes")
    pair = chat()
    good = turn(pair, "first", PROMPT)
    assert reused(pair, good | {"kvferry_seal": "0" * 64}, name="forged") == 0
    assert context_failures(pair) == ["unauthenticated"]
    assert reused(pair, good) == HELD


def test_nothing_is_held_unless_it_is_asked_for(make_pair):
    pair = make_pair()
    assert turn(pair, "first", PROMPT) is None
    pair.settle()


@pytest.mark.parametrize(
    ("options", "named"),
    [
        ({"on_failure": "fail"}, "kv_load_failure_policy"),
        ({"layers": "MF"}, "recurrent state"),
        ({"layers": "FFD"}, "drafter"),
        ({"bidirectional_kv_xfer": "false"}, "true or false"),
        ({"decoder_kv_blocks_ttl": 0}, "decoder_kv_blocks_ttl"),
        ({"kv_recompute_threshold": -1}, "kv_recompute_threshold"),
        ({"held_fraction": 2}, "held_fraction"),
    ],
)
def test_what_cannot_work_is_refused_at_start_up(options, named):
    with pytest.raises((errors.Error, ValueError), match=named):
        Engine("kv_producer", **TURNS | options)
