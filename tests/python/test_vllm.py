"""The connector under vLLM's own factory and Scheduler, driven as the prefill/decode proxy drives a pair."""

import importlib.util
import json
import re
import time

import pytest

import kvferry
from kvferry import errors
from support import PATIENCE, ROOT, prompt_of

if importlib.util.find_spec("vllm") is None:
    pytest.skip("vllm is not installed", allow_module_level=True)

import prometheus_client
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.v1.engine import FinishReason
from vllm.v1.request import RequestStatus

from kvferry.vllm import KvferryConnector, _version
from vllm_engine import Engine
from vllm_model import HEAD_SIZE, KV_HEADS, expected_output

# What the proxy sends with the prompt.
FOR_REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
BYTES_PER_TOKEN = 2 * KV_HEADS * 2 * HEAD_SIZE * 2


class Pair:
    def __init__(self, layers, context, generation):
        self.context = Engine("kv_producer", layers, **context)
        self.generation = Engine("kv_consumer", layers, **generation)

    def run(self, until, engines=None):
        deadline = time.monotonic() + PATIENCE
        while not until():
            assert time.monotonic() < deadline, "the engines made no progress"
            for engine in engines or (self.context, self.generation):
                engine.step()
            time.sleep(0.001)

    def prefill(self, name, prompt, **options):
        self.context.add(f"context-{name}", prompt, 1, FOR_REMOTE_DECODE, **options)
        self.run(lambda: f"context-{name}" in self.context.results, [self.context])
        return self.context.results[f"context-{name}"].kv_transfer_params

    def decode(self, name, prompt, params, tokens=4, **options):
        """Checks the output, and returns how many prompt tokens the generation side computed."""
        self.generation.add(name, prompt, tokens, params, **options)
        return self.finish(name, prompt, tokens)

    def finish(self, name, prompt, tokens=4):
        self.run(lambda: name in self.generation.results)
        assert list(self.generation.requests[name].output_token_ids) == expected_output(prompt, tokens)
        return self.generation.computed[name] - (tokens - 1)

    def serve(self, name, prompt):
        return self.decode(name, prompt, self.prefill(name, prompt))

    def settle(self):
        """Every block on both sides is free again. Leases outlast PATIENCE, so none can have come back by expiring."""
        self.run(lambda: self.context.idle and self.generation.idle)

    def failures(self):
        return {code for _, code in self.generation.totals()["failures"]}

    def fetched_bytes(self):
        return [row[1] for row in self.generation.totals()["fetches"]]


@pytest.fixture
def make_pair():
    pairs = []

    def make(layers="FF", context=None, generation=None):
        pairs.append(Pair(layers, {"lease": 2 * PATIENCE, **(context or {})}, generation or {}))
        return pairs[-1]

    yield make
    for pair in pairs:
        pair.context.close()
        pair.generation.close()


@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("FF", {}, {"path": "ucx-tcp"}),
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


def test_parameters_from_a_client_cannot_stop_the_engine(make_pair):
    pair = make_pair()
    good = pair.prefill("good", prompt_of(30))
    spoilt = [{"kvferry_ticket": value} for value in (None, 7, "", "\ud800", good["kvferry_ticket"][:-9])]
    for index, change in enumerate([*spoilt, {"kvferry_lease": "soon"}, {"kvferry_lease": [1]}]):
        assert pair.decode(f"bad{index}", prompt_of(30, seed=10 + index), good | change) == 30
    assert pair.decode("none", prompt_of(30, seed=9), {"do_remote_prefill": True}) == 30


def test_the_samples_of_one_prompt_share_a_ticket(make_pair):
    pair = make_pair(generation={"on_failure": "fail"})
    prompt = prompt_of(50)
    params = pair.prefill("samples", prompt)
    for name in "ab":
        pair.generation.add(name, prompt, 4, params)
    for name in "ab":
        pair.finish(name, prompt)
    pair.settle()


def test_statistics_reach_the_log_and_prometheus(make_pair):
    pair = make_pair(generation={"tp": 2, "path": "ucx-tcp"})
    pair.serve("counted", prompt_of(50))
    pair.settle()
    config = pair.generation.config
    log = KVConnectorLogging(config.kv_transfer_config)
    metrics = KVConnectorProm(config, ["engine"], {0: ["0"]})
    for data in pair.generation.stats + pair.context.stats:
        log.observe(data)
        metrics.observe(data)
    lines = []
    log.log(lambda text, *values: lines.append(text % values))
    assert "Offers=1, Fetches=2, Failures=0" in lines[0]
    for kind in ("offer", "fetch"):
        labels = {"engine": "0", "kind": kind, "link": "tcp"}
        moved = prometheus_client.REGISTRY.get_sample_value("vllm:kvferry_transfer_bytes_total", labels)
        assert moved == 50 * BYTES_PER_TOKEN


def test_an_unknown_option_stops_start_up():
    with pytest.raises(errors.InvalidArgumentError, match="no option 'lisen'"):
        Engine("kv_producer", lisen="127.0.0.1:0")


def test_an_unsupported_vllm_is_refused(monkeypatch):
    monkeypatch.setattr(_version.metadata, "version", lambda name: "0.11.2")
    with pytest.raises(errors.UnsupportedError, match=r"0\.11\.2 is installed"):
        _version.require_supported_vllm()


def test_the_documented_commands_configure_a_working_pair(make_pair):
    text = (ROOT / "docs" / "integration.md").read_text()
    configs = [KVTransferConfig(**json.loads(found)) for found in re.findall(r"--kv-transfer-config '([^']*)'", text)]
    assert [config.kv_role for config in configs] == ["kv_producer", "kv_consumer"]
    assert {KVConnectorFactory.get_connector_class(config) for config in configs} == {KvferryConnector}
    pair = make_pair("FF", *({**config.kv_connector_extra_config, "listen": "127.0.0.1:0"} for config in configs))
    assert pair.serve("documented", prompt_of(50)) == 1
