"""The connector under vLLM's own factory and Scheduler: layouts, and the life of a request."""

import pytest

import kvferry
from support import prompt_of

pytest.importorskip("vllm")

from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from kvferry.vllm import KvferryConnector, _gates
from vllm_engine import model_config, write_checkpoint
from vllm_pair import BYTES_PER_TOKEN, FOR_REMOTE_DECODE


@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("FF", {}, {"path": "ucx-tcp"}),
        ("MFW", {"asynchronous": False}, {"asynchronous": False}),
        ("FF", {"backend": "TRITON_FLASH_ATTN"}, {"tp": 2, "block_size": 32, "backend": "TRITON_FLASHINFER"}),
        ("LL", {"backend": "TOKENSPEED_MLA"}, {"tp": 2, "block_size": 32, "backend": "FLASHMLA"}),
        ("FFD", {"tp": 2}, {}),
        ("FF", {"tp": 2, "order": "LBHNC"}, {"tp": 4, "block_size": 32, "order": "BLNHC", "backend": "FLASHINFER"}),
        ("FF", {"tp": 8, "block_size": 64, "kernel_block_size": 16}, {"tp": 2, "order": "LHBNC"}),
        ("FFF", {"pp": 2, "tp": 2}, {"block_size": 32, "kernel_block_size": 16}),
        ("LL", {"tp": 2, "backend": "FLASHMLA"}, {"tp": 4, "block_size": 64, "backend": "TRITON_MLA"}),
        ("WWF", {"tp": 2}, {"block_size": 32}),
        ("WWF", {"block_size": 32}, {"tp": 2}),
        ("MMF", {"prefix_caching": False}, {"tp": 2, "block_size": 32, "prefix_caching": False}),
        ("MFW", {"tp": 2}, {}),
        ("FF", {"backend": "CPU_ATTN", "order": "LBHNC"}, {"tp": 2, "backend": "CPU_ATTN", "order": "LBHNC"}),
        ("FF", {"tp": 2, "backend": "ROCM_ATTN"}, {"tp": 2, "backend": "ROCM_ATTN"}),
    ],
    ids=lambda value: value if isinstance(value, str) else ",".join(f"{k}={v}" for k, v in value.items()),
)
def test_the_generation_side_computes_only_the_last_prompt_token(make_pair, layers, context, generation):
    pair = make_pair(layers, context, generation)
    # 103 and 104 put a window's start at the two sides of a block's edge.
    for length in (2, 64, 103, 104, 150):
        assert pair.serve(f"request{length}", prompt_of(length, seed=length)) == 1
    pair.settle()
    assert not pair.failures()


def test_loads_are_asynchronous(make_pair):
    pair = make_pair()
    prompt = prompt_of(50)
    # The context side does not step, so its offer does not exist yet.
    waiting = pair.generation.add("waiting", prompt, 4, pair.prefill("waiting", prompt))
    pair.generation.add("local", prompt_of(20, seed=2), 8, None)
    pair.run(lambda: "local" in pair.generation.results, [pair.generation])
    assert waiting.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    assert pair.finish("waiting", prompt) == 1


def test_a_prefix_hit_fetches_only_the_tail(make_pair):
    pair = make_pair()
    prompt = prompt_of(100)
    pair.serve("first", prompt[:70])
    assert pair.serve("second", prompt) == 1
    assert pair.fetched_bytes() == [70 * BYTES_PER_TOKEN, (100 - 64) * BYTES_PER_TOKEN]


@pytest.mark.parametrize("layers", ["WF", "MF"])
def test_a_hybrid_model_reuses_only_what_was_fetched(make_pair, layers):
    pair = make_pair(layers)
    prompt = prompt_of(140)
    for length in (98, 99, 130, 140):
        assert pair.serve(f"remote{length}", prompt[:length]) == 1
        pair.decode(f"local{length}", [*prompt[: length - 1], 1, 2], None)
    pair.settle()


def test_a_full_hit_releases_the_offer_without_fetching(make_pair):
    pair = make_pair("WF")
    prompt = prompt_of(65)
    pair.decode("local", prompt, None)
    assert pair.serve("hit", prompt) == 1
    pair.settle()
    assert pair.fetched_bytes() == []


def test_an_abort_before_scheduling_releases_the_offer(make_pair):
    pair = make_pair(context={"tp": 2})
    pair.generation.add("aborted", prompt_of(50), 4, pair.prefill("aborted", prompt_of(50)))
    pair.generation.abort("aborted")
    assert not pair.context.idle
    pair.settle()
    assert pair.fetched_bytes() == []


def test_an_abort_during_the_fetch_frees_both_sides(make_pair):
    pair = make_pair(generation={"tp": 2})
    request = pair.generation.add("aborted", prompt_of(50), 4, pair.prefill("aborted", prompt_of(50)))
    pair.generation.step()
    assert request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
    pair.generation.abort("aborted")
    assert not pair.generation.idle
    pair.run(lambda: pair.generation.idle, [pair.generation])
    assert pair.failures() == {"cancelled"}
    pair.settle()


def test_an_abort_on_the_context_side_offers_nothing(make_pair):
    pair = make_pair()
    pair.context.add("aborted", prompt_of(150), 1, FOR_REMOTE_DECODE)
    pair.context.step()
    pair.context.abort("aborted")
    pair.settle()
    assert not pair.context.stats


def test_a_preempted_request_recomputes_instead_of_fetching_again(make_pair):
    pair = make_pair(generation={"blocks": 18})
    prompts = {name: prompt_of(100, seed=seed) for seed, name in enumerate("ab")}
    for name, prompt in prompts.items():
        pair.generation.add(name, prompt, 100, pair.prefill(name, prompt))
    for name, prompt in prompts.items():
        pair.finish(name, prompt, 100)
    assert any(request.num_preemptions for request in pair.generation.requests.values())
    assert len(pair.fetched_bytes()) == 2
    assert not pair.failures()
    pair.settle()


def test_a_queued_request_renews_its_lease(make_pair):
    pair = make_pair(context={"lease": 2}, generation={"blocks": 18})
    prompt = prompt_of(150)
    queued = pair.prefill("queued", prompt)
    pair.prefill("abandoned", prompt_of(20, seed=3))
    # This request takes most of the blocks, and waits for an offer that never comes.
    never = kvferry.Ticket("never", 200, kvferry.Ticket.parse(queued["kvferry_ticket"]).ranks)
    pair.generation.add("hog", prompt_of(200, seed=4), 4, queued | {"kvferry_ticket": str(never)})
    request = pair.generation.add("queued", prompt, 4, queued)

    # The younger offer, which nothing renews, expires first.
    pair.run(lambda: ["offer", "lease_expired"] in pair.context.totals()["failures"])
    assert request.status == RequestStatus.WAITING
    pair.generation.abort("hog")
    assert pair.finish("queued", prompt) == 1


@pytest.mark.parametrize("layers", ["FF", "WMF"])
def test_a_failed_load_is_recomputed(make_pair, layers):
    pair = make_pair(layers, context={"tp": 2}, generation={"tp": 2})
    prompt = prompt_of(100)
    params = pair.prefill("lost", prompt)
    pair.context.step()
    # One rank dies, so the load fails on one of the two generation ranks only.
    pair.context.workers[1].connector.shutdown()
    pair.generation.add("lost", prompt, 4, params)
    assert pair.finish("lost", prompt) == 100
    assert len(pair.generation.totals()["failures"]) == 1
    pair.run(lambda: pair.generation.idle, [pair.generation])


def test_a_failed_load_fails_the_request_under_that_policy(make_pair):
    pair = make_pair(context={"revision": "old"}, generation={"revision": "new", "on_failure": "fail"})
    pair.generation.add("refused", prompt_of(50), 4, pair.prefill("refused", prompt_of(50)))
    pair.run(lambda: "refused" in pair.generation.results and pair.generation.idle)
    assert pair.generation.results["refused"].finish_reason == FinishReason.ERROR
    assert pair.failures() == {"mismatch"}


def test_a_ticket_is_good_only_for_its_own_prompt_and_salt(make_pair):
    pair = make_pair()
    assert pair.decode("prompt", prompt_of(50, seed=1), pair.prefill("prompt", prompt_of(50, seed=2))) == 50
    assert pair.decode("salt", prompt_of(50), pair.prefill("salt", prompt_of(50), cache_salt="a"), cache_salt="b") == 50
    assert pair.failures() == {"mismatch"}
    assert pair.decode("shorter", prompt_of(20, seed=3), pair.prefill("shorter", prompt_of(50, seed=3))) == 20
    pair.settle()


@pytest.mark.parametrize(
    ("context", "generation"),
    [({"backend": "ROCM_ATTN"}, {}), ({"backend": "ROCM_ATTN"}, {"backend": "ROCM_ATTN", "block_size": 32})],
)
def test_opaque_pages_move_only_between_equal_formats(make_pair, context, generation):
    pair = make_pair("FF", context, generation)
    assert pair.serve("opaque", prompt_of(50)) == 50
    assert pair.failures() == {"mismatch"}


@pytest.mark.parametrize("layers", ["MF", "MFW"])
def test_a_hybrid_model_reads_no_nan_beside_the_fetched_tokens(make_pair, layers, monkeypatch):
    """The pools start as NaN, the workers zero what vLLM's scheduler lists, and attention reads whole blocks."""
    sizes = {"block_size": 32, "kernel_block_size": 16}
    assert make_pair(layers, sizes, sizes).serve("zeroed", prompt_of(103)) == 1

    # The control: vLLM lists no block of a group that the connector says it loads.
    monkeypatch.setattr(KvferryConnector, "get_loaded_kv_cache_group_ids", lambda *_: tuple(range(len(layers))))
    with pytest.raises(AssertionError, match="reads NaN"):
        make_pair(layers, sizes, sizes).serve("stale", prompt_of(103))


@pytest.fixture
def waits(monkeypatch):
    """For each transfer, how many forward passes of its engine it waits for. A number stands in for a CUDA event."""
    found = {"offer": [], "fetch": [], "passes": 0}

    def spy(kind):
        start = getattr(kvferry.Transceiver, kind)

        def started(self, *arguments, after, **options):
            found[kind].append(after[0])
            return start(self, *arguments, **options)

        monkeypatch.setattr(kvferry.Transceiver, kind, started)

    spy("offer")
    spy("fetch")
    monkeypatch.setattr(_gates.Gates, "now", lambda self: (found["passes"],))
    finish = KvferryConnector.wait_for_save

    def count(self):
        found["passes"] += 1
        finish(self)

    monkeypatch.setattr(KvferryConnector, "wait_for_save", count)
    return found


def test_an_offer_waits_only_for_the_step_that_wrote_its_blocks(make_pair, waits):
    pair = make_pair()
    # Two steps of 64 tokens. The unrelated third is queued before the second's output is there.
    pair.context.add("first", prompt_of(128), 1, FOR_REMOTE_DECODE)
    pair.context.add("unrelated", prompt_of(250, seed=1), 1, None)
    pair.run(lambda: waits["offer"], [pair.context])
    assert waits["passes"] > 3
    assert waits["offer"] == [2]


@pytest.mark.parametrize(("layers", "gated"), [("FF", False), ("MF", True)])
def test_a_fetch_waits_only_for_the_zeroing_of_its_blocks(make_pair, waits, layers, gated):
    pair = make_pair(layers)
    assert pair.serve("request", prompt_of(50)) == 1
    assert (waits["fetch"][0] > 0) == gated


def test_layers_with_different_head_counts_move_between_tp_sizes(make_pair, tmp_path):
    """At TP 4 each rank has one head of either kind, of which the window layers have two in all."""
    model = model_config(write_checkpoint(tmp_path, swa_num_key_value_heads=2))
    side = {"model": model, "kv_heads": {"W": 2}}
    assert make_pair("WF", side, side | {"tp": 4}).serve("request", prompt_of(100)) == 1


def test_head_counts_come_from_each_layer_of_the_architecture(make_pair, tmp_path):
    model = model_config(write_checkpoint(tmp_path))
    model.model_arch_config.per_layer_overrides = [{"total_num_kv_heads": 1}, {}]
    side = {"model": model, "kv_heads": {"W": 1}}
    assert make_pair("WF", side | {"tp": 4}, side | {"tp": 2}).serve("request", prompt_of(100)) == 1


def test_a_drafter_on_the_generation_side_alone_starts_from_zeros(make_pair):
    pair = make_pair("FF", generation={"layers": "FFD", "tp": 2})
    pair.generation.model.undrafted_tokens = 99
    assert pair.serve("request", prompt_of(100)) == 1
    pair.generation.add("aborted", prompt_of(50, seed=1), 4, pair.prefill("aborted", prompt_of(50, seed=1)))
    pair.generation.abort("aborted")
    pair.settle()
    assert not pair.failures()
