"""The SGLang back end against SGLang's own pools and queues. It needs SGLang in this environment."""

import contextlib
import http.server
import importlib.util
import json
import os
import socket
import subprocess
import sys
import threading
import time
from dataclasses import replace
from types import SimpleNamespace

import pytest

from engines.servers import has_gpu
from engines.sglang_servers import NO_KERNELS, ON_CPU

if not importlib.util.find_spec("sglang"):
    pytest.skip("needs SGLang in this environment", allow_module_level=True)
if not has_gpu():
    os.environ.update(ON_CPU)
    sys.path.insert(0, str(NO_KERNELS))

import prometheus_client
import torch
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.managers.scheduler_components.weight_updater import SchedulerWeightUpdaterManager
from sglang.srt.plugins import load_plugins
from sglang.srt.runtime_context import get_context, get_disagg

load_plugins()

from kvferry import Ticket  # noqa: E402
from kvferry.errors import UnsupportedError  # noqa: E402
from sglang_schedulers import FIRST_LOGPROB, FIRST_TOKEN, Decode, Node, Prefill, Shape, wait_for  # noqa: E402

PROMPT = list(range(100, 190))
ROOM = 2**62 + 6
NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture
def start(monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", "a secret for these tests, long enough")
    monkeypatch.setenv("SGLANG_HOST_IP", "127.0.0.1")
    settings = {"host": "127.0.0.1", "disaggregation_transfer_backend": "kvferry", "disable_overlap_schedule": True}
    with get_context().override_server_args(**settings), contextlib.ExitStack() as nodes:
        yield lambda *shape, **options: nodes.enter_context(contextlib.closing(Node(*shape, **options)))


def begin(start, ours=None, theirs=None, **options):
    context, generation = start(ours or Shape(), "prefill", **options), start(theirs or Shape(), "decode")
    return Prefill(context, PROMPT, ROOM), Decode(generation, PROMPT, ROOM, context.port)


def finish(prefill, decode, cached=0):
    decode.allocate(cached)
    for end in (25, 50, 85, len(PROMPT)):
        prefill.compute(end)
    decode.reach(KVPoll.Success)
    prefill.reach(KVPoll.Success)
    assert decode.holds(cached, len(PROMPT))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=NO_GPU)])
@pytest.mark.parametrize(
    ("layers", "context", "generation"),
    [
        ("FFFF", {"tp": 2}, {"page": 16}),
        ("FFFF", {"page": 8}, {"tp": 4}),
        ("FFFF", {"tp": 4}, {"page": 4}),
        ("FFFFF", {"pp": 2, "tp": 2}, {}),
        ("FFFFF", {"pp": 2}, {"pp": 2, "page": 4}),
        ("LLL", {"tp": 4, "page": 16}, {"tp": 2}),
        ("LLL", {"pp": 2}, {"tp": 2, "page": 4}),
        ("WWFW", {"tp": 2, "page": 4}, {"page": 16}),
        ("WWFW", {}, {"tp": 2}),
        ("DDFD", {"tp": 2}, {"page": 4}),
        ("DDFD", {"page": 4}, {"tp": 2}),
        ("MFM", {"tp": 2}, {"tp": 2, "page": 4}),
    ],
)
@pytest.mark.parametrize("cached", [0, 32])
def test_every_cell_and_the_first_token_arrive(start, layers, context, generation, cached, device):
    prefill, decode = begin(start, Shape(layers, device=device, **context), Shape(layers, device=device, **generation))
    finish(prefill, decode, cached)
    assert decode.is_untouched(cached)
    assert decode.first_tokens() == {(FIRST_TOKEN, FIRST_LOGPROB, ROOM)}


@pytest.mark.parametrize("layers", ["FF", "WF", "DF"])
def test_a_chunk_moves_before_the_next_is_computed(start, layers):
    prefill, decode = begin(start, Shape(layers, page=4), Shape(layers))
    decode.allocate()
    prefill.compute(50)
    wait_for(lambda: decode.holds(0, 48))
    assert decode.poll() == KVPoll.Transferring


@NO_GPU
@pytest.mark.parametrize("path", ["auto", "tcp"])
def test_a_chunk_waits_for_its_forward_pass_on_another_cuda_stream(start, path):
    context = start(Shape(device="cuda"), "prefill")
    generation = start(Shape(device="cuda", page=4), "decode", path=path)
    prefill, decode = Prefill(context, PROMPT, ROOM), Decode(generation, PROMPT, ROOM, context.port)
    decode.allocate()
    stream = torch.cuda.Stream()
    for end in (25, 50, len(PROMPT)):
        prefill.compute(end, stream)
    decode.reach(KVPoll.Success)
    assert decode.holds(0, len(PROMPT))


@pytest.mark.parametrize("later_stage", ["is read", "is aborted", "loses its reader"])
def test_the_first_stage_concludes_a_request_only_with_the_later_ones(start, later_stage):
    prefill, decode = begin(start, Shape(pp=2), Shape(pp=2), lease="2s")
    first, second = prefill.ends
    decode.allocate(ranks=slice(1))
    prefill.compute(len(PROMPT))
    wait_for(lambda: first.poll() == KVPoll.Success)
    assert first.poll_pp_release() == KVPoll.Transferring

    if later_stage == "is read":
        decode.allocate(ranks=slice(1, 2))
    elif later_stage == "is aborted":
        second.abort()
    else:
        decode.ranks[1].manager.close()
    # As in SGLang, nothing polls the second stage until the first has decided.
    wait_for(lambda: first.poll_pp_release() != KVPoll.Transferring)
    assert first.poll_pp_release() == second.poll() == (KVPoll.Success if later_stage == "is read" else KVPoll.Failed)
    if later_stage == "is read":
        decode.reach(KVPoll.Success)
        assert decode.holds(0, len(PROMPT))

    second.clear()
    wait_for(lambda: first.poll_pp_release() == KVPoll.Transferring)


def test_a_prompt_waits_until_the_generation_side_has_room_and_outlasts_its_lease(start):
    prefill, decode = begin(start, Shape(tp=4), lease="1s")
    decode.reach(KVPoll.WaitingForInput)
    time.sleep(2.5)
    assert prefill.poll() == KVPoll.Bootstrapping
    finish(prefill, decode)


def test_an_offer_that_nobody_claims_ends_with_its_lease(start):
    assert "lease_expired" in Prefill(start(Shape(), "prefill", lease="100ms"), PROMPT, ROOM).failure()


def test_attention_dp_finds_the_group_by_room_or_by_rank(start):
    context, generation = start(Shape(dp=2), "prefill"), start(Shape(dp=2, tp=2), "decode")
    finish(Prefill(context, PROMPT, 11, group=1), Decode(generation, PROMPT, 11, context.port))
    named = {"disagg_prefill_dp_rank": 0}
    finish(Prefill(context, PROMPT, 13, **named), Decode(generation, PROMPT, 13, context.port, group=1, **named))
    assert "follow_bootstrap_room" in Prefill(context, PROMPT, 15, group=0).failure()


@pytest.mark.parametrize("computed", [0, 50])
@pytest.mark.parametrize("aborted", [0, 1], ids=["context", "generation"])
def test_an_abort_ends_both_sides(start, aborted, computed):
    prefill, decode = sides = begin(start, Shape(tp=2), lease="10min")
    if computed or not aborted:
        decode.allocate()
    if computed:
        prefill.compute(computed)
    sides[aborted].abort()
    assert "cancelled" in sides[1 - aborted].failure()
    assert all(not rank.manager.transceiver.status().transfers for side in sides for rank in side.ranks)


def test_a_context_server_that_dies_fails_its_requests(start):
    context = start(Shape(), "prefill")
    prefill, decode = Prefill(context, PROMPT, ROOM), Decode(start(Shape(), "decode"), PROMPT, ROOM, context.port)
    decode.allocate()
    prefill.compute(50)
    prefill.ranks[0].manager.close()
    assert any(code in decode.failure() for code in ("closed", "peer_lost"))


def test_a_new_generation_server_takes_over_from_one_that_died(start):
    context, first = start(Shape(), "prefill", lease="1s"), start(Shape(), "decode")
    prefill = Prefill(context, PROMPT, ROOM)
    Decode(first, PROMPT, ROOM, context.port).allocate()
    prefill.compute(50)
    first.close()
    assert "lease_expired" in prefill.failure()
    second = start(Shape(), "decode")
    finish(Prefill(context, PROMPT, 5), Decode(second, PROMPT, 5, context.port))


@pytest.mark.parametrize(
    ("prompt", "options", "named"),
    [
        ([*PROMPT[:-1], 1], {}, "token"),
        (PROMPT, {"cache_salt": "tenant"}, "salt"),
        (PROMPT, {"extra_key": "tenant"}, "salt"),
        (PROMPT, {"input_embeds": [[0.5]] * len(PROMPT)}, "input key"),
    ],
)
def test_another_input_is_refused(start, prompt, options, named):
    context = start(Shape(), "prefill")
    prefill = Prefill(context, PROMPT, ROOM)
    decode = Decode(start(Shape(), "decode"), prompt, ROOM, context.port, **options)
    decode.allocate()
    assert "(mismatch)" in decode.failure()
    assert named in decode.failure()
    assert "gave the request up" in prefill.failure()


@pytest.mark.parametrize(
    ("layers", "other", "named"),
    [
        ("FF", {"rope_theta": 5e5}, "rope theta"),
        ("FF", {"neox": False}, "rope pairs"),
        ("MF", {"tp": 2}, "at TP 2 only"),
    ],
)
def test_another_model_is_refused(start, layers, other, named, caplog):
    _, decode = begin(start, Shape(layers), replace(Shape(layers), **other))
    decode.allocate()
    assert named in decode.failure()
    assert "until this is put right (mismatch)" in caplog.text


def test_after_a_live_update_both_sides_need_one_version(start):
    context, generation = start(Shape(), "prefill"), start(Shape(), "decode")
    models = [node.groups[0][0].manager.model for node in (context, generation)]
    for model in models:
        model.weights_changed()
    Prefill(context, PROMPT, 1)
    decode = Decode(generation, PROMPT, 1, context.port)
    decode.allocate()
    assert "weight version" in decode.failure()

    for model in models:
        model.weights_named("2")
    finish(Prefill(context, PROMPT, 2), Decode(generation, PROMPT, 2, context.port))

    prefill, decode = Prefill(context, PROMPT, 3), Decode(generation, PROMPT, 3, context.port)
    decode.allocate()
    prefill.compute(50)
    models[0].weights_changed()
    prefill.compute(len(PROMPT))
    assert "the weights changed" in prefill.failure()
    assert "cancelled" in decode.failure()


def test_weights_that_a_trainer_writes_from_outside_count_as_an_update(start):
    context, generation = start(Shape(), "prefill"), start(Shape(), "decode")
    updater = SimpleNamespace(scheduler=generation.groups[0][0].scheduler, _session="open")
    SchedulerWeightUpdaterManager.begin_weight_update(updater, None)
    Prefill(context, PROMPT, 1)
    decode = Decode(generation, PROMPT, 1, context.port)
    decode.allocate()
    assert "weight version" in decode.failure()


def test_a_bootstrap_server_that_trickles_fails_the_request(start, monkeypatch):
    monkeypatch.setattr("kvferry.sglang._bootstrap._CALL_SECONDS", 0.5)

    def trickle():
        with listener.accept()[0] as client, contextlib.suppress(OSError):
            client.sendall(b"HTTP/1.0 200 OK\r\n\r\n")
            for _ in range(1200):
                client.sendall(b" ")
                time.sleep(0.05)

    with socket.create_server(("127.0.0.1", 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        assert "timed out" in Decode(start(Shape(), "decode"), PROMPT, ROOM, listener.getsockname()[1]).failure()


@pytest.mark.parametrize("working", [False, True])
def test_a_client_cannot_raise_the_alarm(start, monkeypatch, working):
    monkeypatch.setattr("kvferry.sglang._sglang.has_metrics", lambda: True)
    context, generation = start(Shape(), "prefill"), start(Shape(), "decode")
    if working:
        finish(Prefill(context, PROMPT, 1), Decode(generation, PROMPT, 1, context.port))

    def alarms():
        gauges = (each for each in prometheus_client.REGISTRY.collect() if each.name == "sglang:kvferry_misconfigured")
        return {sample.labels["code"] for sample in next(gauges).samples if sample.value}

    with http.server.HTTPServer(("127.0.0.1", 0), http.server.BaseHTTPRequestHandler) as other:
        threading.Thread(target=other.handle_request, daemon=True).start()
        assert "answers with status 501" in Decode(generation, PROMPT, 2, other.server_port).failure()
    assert not alarms()

    # On a server that has fetched nothing, this is also what a wrong secret looks like.
    ticket = Ticket("made-up", len(PROMPT), [context.groups[0][0].manager.transceiver.descriptor])
    params = {"kvferry_ticket": str(ticket), "kvferry_terms": "{}", "kvferry_seal": "0"}
    handover = {"kvferry": json.dumps({"kv_transfer_params": params, "first_token": 1})}
    assert "(unauthenticated)" in Decode(generation, PROMPT, 3, 1, custom_params=handover).failure()
    assert alarms() == (set() if working else {"unauthenticated"})
    finish(Prefill(context, PROMPT, 4), Decode(generation, PROMPT, 4, context.port))
    assert not alarms()


def test_ranks_that_another_secret_sealed_are_not_dialled(start, monkeypatch):
    context = start(Shape(), "prefill")
    monkeypatch.setenv("KVFERRY_SECRET", "another secret, which is long enough too")
    assert "(unauthenticated)" in Decode(start(Shape(), "decode"), PROMPT, ROOM, context.port).failure()
    assert not context.groups[0][0].manager.transceiver.status().peers


@pytest.mark.parametrize("handover", [7, "{", "[]", json.dumps({"kv_transfer_params": {}, "first_token": 1})])
def test_a_malformed_handover_fails_only_its_request(start, handover):
    generation = start(Shape(), "decode")
    assert "(invalid_argument)" in Decode(generation, PROMPT, ROOM, 1, custom_params={"kvferry": handover}).failure()


def test_a_room_serves_one_request_and_must_fit_its_buffer(start):
    context, generation = start(Shape(), "prefill"), start(Shape(), "decode")
    finish(Prefill(context, PROMPT, ROOM), Decode(generation, PROMPT, ROOM, context.port))
    assert "(duplicate_id)" in Prefill(context, PROMPT, ROOM).failure()
    assert "bootstrap_room must be" in Decode(generation, PROMPT, -1, context.port).failure()


def test_what_cannot_move_is_refused_at_start_up(start):
    with pytest.raises(UnsupportedError, match="all layers to be alike"):
        start(Shape("WFWF", pp=2), "decode")
    with pytest.raises(UnsupportedError, match="takes no secret"):
        start(Shape(), "decode", secrets=["shown"])
    with (
        get_disagg().override(disaggregation_enable_kv_checksum=True),
        pytest.raises(UnsupportedError, match="checksum"),
    ):
        start(Shape(), "decode")


def test_the_plug_in_loads_nothing_of_kvferry_until_it_is_chosen():
    program = (
        "import sys; from sglang.srt.plugins import load_plugins; load_plugins();"
        "assert 'kvferry_sglang_plugin' in sys.modules and 'kvferry' not in sys.modules"
    )
    path = os.pathsep.join(sys.path)
    assert subprocess.run([sys.executable, "-c", program], env=os.environ | {"PYTHONPATH": path}).returncode == 0
