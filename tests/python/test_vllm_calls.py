"""API calls with several samples or prompts, under the request ids that vLLM's front end gives them."""

import pytest

from support import prompt_of

pytest.importorskip("vllm")

from vllm_pair import BYTES_PER_TOKEN, FOR_REMOTE_DECODE

STRICT = {"on_failure": "fail"}


def ids(side, prompts, samples):
    """By [prompt, sample]."""
    parents = [f"cmpl-call-7-{prompt}-{side * 7}{prompt}" for prompt in range(prompts)]
    return {
        (p, s): f"{s}_{parent}" if samples > 1 else parent for p, parent in enumerate(parents) for s in range(samples)
    }


def prefill(pair, prompts, samples=1, one_by_one=False):
    """The call's answer has the parameters of the first prompt's last sample."""
    names = ids("c", len(prompts), samples)
    for name in names.values():
        pair.context.results.pop(name, None)
    for (prompt, _), name in names.items():
        pair.context.add(name, prompts[prompt], 1, FOR_REMOTE_DECODE)
        pair.run(lambda name=name: not one_by_one or name in pair.context.results, [pair.context])
    pair.run(lambda: all(name in pair.context.results for name in names.values()), [pair.context])
    first = [name for name in pair.context.results if name in [names[0, sample] for sample in range(samples)]]
    return pair.context.results[first[-1]].kv_transfer_params


def decode(pair, prompts, params, samples=1):
    """How many prompt tokens each request computed."""
    names = ids("d", len(prompts), samples)
    for (prompt, _), name in names.items():
        pair.generation.add(name, prompts[prompt], 4, params)
    computed = [pair.finish(name, prompts[prompt]) for (prompt, _), name in names.items()]
    pair.settle()
    assert not pair.failures()
    assert not pair.context.totals()["failures"]
    return computed


@pytest.mark.parametrize("layers", ["FF", "WF", "MF"])
@pytest.mark.parametrize("prefix_caching", [True, False])
def test_no_sample_runs_the_prompt_again(make_pair, layers, prefix_caching):
    side = {"prefix_caching": prefix_caching}
    pair = make_pair(layers, side, side | STRICT)
    prompts = [prompt_of(100)]
    assert decode(pair, prompts, prefill(pair, prompts, 3), 3) == [1, 1, 1]
    if layers == "FF" and prefix_caching:
        assert pair.fetched_bytes() == [tokens * BYTES_PER_TOKEN for tokens in (100, 4, 4)]


def test_samples_share_one_fetch_if_the_router_asked_the_context_side_for_one(make_pair):
    pair = make_pair(generation=STRICT)
    prompts = [prompt_of(100)]
    assert decode(pair, prompts, prefill(pair, prompts), 3) == [1, 4, 4]
    assert len(pair.fetched_bytes()) == 1


def test_the_samples_go_on_if_the_first_is_aborted(make_pair):
    pair = make_pair(generation=STRICT)
    prompt = prompt_of(100)
    params = prefill(pair, [prompt], 2)
    first, second = ids("d", 1, 2).values()
    for name in (first, second):
        pair.generation.add(name, prompt, 4, params)
    pair.generation.step()
    pair.generation.abort(first)
    assert pair.finish(second, prompt) == 1
    pair.settle()


@pytest.mark.parametrize("layers", ["FF", "MF"])
@pytest.mark.parametrize(("samples", "one_by_one"), [(1, False), (1, True), (2, False), (2, True)])
def test_every_prompt_of_a_list_is_fetched(make_pair, layers, samples, one_by_one):
    pair = make_pair(layers, generation=STRICT)
    prompts = [prompt_of(length, seed=length) for length in (20, 150, 1, 70)]
    assert decode(pair, prompts, prefill(pair, prompts, samples, one_by_one), samples) == [1] * 4 * samples


def test_a_data_parallel_engine_offers_only_what_its_answer_names(make_pair):
    pair = make_pair(context={"engine_id": "context_dp1"}, generation=STRICT)
    prompts = [prompt_of(30, seed=1), prompt_of(40, seed=2)]
    assert decode(pair, prompts, prefill(pair, prompts, one_by_one=True)) == [1, 40]


def test_a_request_id_may_be_used_again(make_pair):
    pair = make_pair(generation=STRICT)
    for seed in (1, 3):
        prompts = [prompt_of(30, seed=seed), prompt_of(40, seed=seed + 1)]
        assert decode(pair, prompts, prefill(pair, prompts)) == [1, 1]
        pair.generation.results.clear()
        pair.generation.computed.clear()


def test_a_call_that_the_front_end_rejects_releases_all_its_offers(make_pair, vllm_log):
    pair = make_pair()
    params = prefill(pair, [prompt_of(30, seed=1), prompt_of(20, seed=2)], 2)
    pair.generation.add("rejected", [0], 1, params, abort_immediately=True)
    pair.generation.abort("rejected")
    pair.settle()
    assert "longer prompt" not in vllm_log.text


def test_two_requests_with_one_ticket_share_its_fetch(make_pair):
    pair = make_pair(generation=STRICT)
    prompt = prompt_of(50)
    params = pair.prefill("shared", prompt)
    for name in "ab":
        pair.generation.add(name, prompt, 4, params)
    assert [pair.finish(name, prompt) for name in "ab"] == [1, 2]
    pair.settle()
