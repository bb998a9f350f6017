"""What an operator sees of the connector, and what a client cannot make it do."""

import json
import logging
import re
import socket

import pytest

import kvferry
from kvferry import errors
from support import ROOT, prompt_of

pytest.importorskip("vllm")

import prometheus_client
from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import KVConnectorLogging, KVConnectorProm
from vllm.entrypoints.common.startup import redact_sensitive_args
from vllm.ray.ray_env import get_env_vars_to_copy
from vllm.v1.engine import FinishReason

import kvferry_vllm_plugin
from kvferry._serving import faults
from kvferry.vllm import KvferryConnector, _vllm
from vllm_engine import Engine
from vllm_pair import BYTES_PER_TOKEN, Pair

SECRET, OTHER_SECRET = "a secret of enough bytes", "another secret of enough bytes"


def error_lines(log):
    return [record.getMessage() for record in log.records if record.levelno >= logging.ERROR]


@pytest.mark.parametrize(
    ("options", "on_cuda", "access"),
    [
        ({}, True, "LEGACY_IPC"),
        ({"socket_dir": "/run/kvferry"}, True, "EXPORTS_FD"),
        ({"socket_dir": "/run/kvferry"}, False, "LEGACY_IPC"),
        ({"socket_dir": "/run/kvferry", "path": "tcp"}, True, "IN_PROCESS"),
    ],
)
def test_vllm_is_asked_for_memory_that_the_path_can_share(monkeypatch, options, on_cuda, access):
    monkeypatch.setattr(_vllm, "runs_on_cuda", lambda: on_cuda)
    config = KVTransferConfig(kv_connector="KvferryConnector", kv_role="kv_producer", kv_connector_extra_config=options)
    assert KvferryConnector.kv_cache_access(config) == _vllm.KVCacheAccess[access]


def test_parameters_from_a_client_cannot_stop_the_engine(make_pair):
    # Some of these name a second prompt, whose offer never comes.
    pair = make_pair(generation={"timeout": "200ms"})
    good = pair.prefill("good", prompt_of(30))
    spoilt = [{"kvferry_ticket": value} for value in (None, 7, "", "\ud800", good["kvferry_ticket"][:-9])]
    spoilt += [{"kvferry_terms": value} for value in (None, [1], "{}", "[" * 100_000, "\ud800")]
    for name in json.loads(good["kvferry_terms"]):
        for value in (None, "soon", -1, 1e400, 10**400, [[1]], [[10**400, 0]]):
            spoilt.append({"kvferry_terms": json.dumps(json.loads(good["kvferry_terms"]) | {name: value})})
    for index, change in enumerate(spoilt):
        assert pair.decode(f"cmpl-bad-{index % 2}-{index:08}", prompt_of(3, seed=index), good | change, tokens=1) == 3
    assert pair.decode("none", prompt_of(30, seed=9), {"do_remote_prefill": True}) == 30


def test_with_a_secret_a_made_up_ticket_dials_nothing(make_pair, monkeypatch):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    pair = make_pair()
    good = pair.prefill("good", prompt_of(30))
    with socket.create_server(("127.0.0.1", 0)) as bait:
        address = f"127.0.0.1:{bait.getsockname()[1]}"
        forged = good | {"kvferry_ticket": str(kvferry.Ticket("made-up", 30, [kvferry.Descriptor(address)]))}
        for index, seal in enumerate([good["kvferry_seal"], "", None, ["x"], "\ud800"]):
            assert pair.decode(f"forged{index}", prompt_of(30, seed=index + 1), forged | {"kvferry_seal": seal}) == 30
        pair.generation.add("rejected", [0], 1, forged, abort_immediately=True)
        pair.generation.abort("rejected")
        assert pair.failures() == {"unauthenticated"}
        assert pair.decode("good", prompt_of(30), good) == 1
        pair.settle()
        bait.setblocking(False)
        with pytest.raises(BlockingIOError):
            bait.accept()


def test_a_made_up_ticket_raises_no_alarm_while_fetches_succeed(make_pair, monkeypatch, vllm_log):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    pair = make_pair()
    good = pair.prefill("good", prompt_of(30))
    forged = good | {"kvferry_ticket": str(kvferry.Ticket("made-up", 30, [kvferry.Descriptor("127.0.0.1:1")]))}

    def faults_after_forgery(seed):
        assert pair.decode(f"forged{seed}", prompt_of(30, seed=seed), forged) == 30
        return pair.faults()

    # On an engine that has fetched nothing, this is also what a wrong secret looks like.
    assert faults_after_forgery(1) == {"unauthenticated"}
    assert pair.decode("good", prompt_of(30), good) == 1
    assert not pair.faults()
    assert not faults_after_forgery(2)
    assert len(error_lines(vllm_log)) == 1
    assert "refused a ticket that names 127.0.0.1:1" in vllm_log.text


@pytest.mark.parametrize(
    ("context", "generation", "works"),
    [
        (f"{SECRET}\n{OTHER_SECRET}", OTHER_SECRET, True),
        (SECRET, f"{OTHER_SECRET}\n{SECRET}", True),
        (SECRET, OTHER_SECRET, False),
        ("", SECRET, False),
        (SECRET, "", False),
    ],
)
@pytest.mark.parametrize("layers", ["FF", "MF"])
def test_the_sides_need_a_secret_in_common(monkeypatch, vllm_log, layers, context, generation, works):
    pair = Pair.__new__(Pair)
    monkeypatch.setenv("KVFERRY_SECRET", context)
    pair.context = Engine("kv_producer", layers)
    monkeypatch.setenv("KVFERRY_SECRET", generation)
    pair.generation = Engine("kv_consumer", layers, on_failure="fail")
    try:
        pair.generation.add("request", prompt_of(50), 4, pair.prefill("request", prompt_of(50)))
        pair.run(lambda: "request" in pair.generation.results and pair.generation.idle)
        assert (pair.generation.results["request"].finish_reason != FinishReason.ERROR) == works
        assert pair.faults() == (set() if works else {"unauthenticated"})
        assert [("KVFERRY_SECRET" in line) for line in error_lines(vllm_log)] == ([] if works else [True])
    finally:
        pair.close()


def test_the_last_release_of_the_connector_is_refused_by_name(make_pair, vllm_log):
    pair = make_pair()
    ticket = pair.prefill("old", prompt_of(30))["kvferry_ticket"]
    old = {"do_remote_prefill": True, "do_remote_decode": False, "kvferry_ticket": ticket, "kvferry_lease": 30.0}
    assert pair.decode("old", prompt_of(30), old) == 30
    assert "kvferry 0.1.0" in error_lines(vllm_log)[0]


def test_a_fault_is_one_error_and_shows_until_it_ends(make_pair, vllm_log, monkeypatch):
    pair = make_pair()

    def mismatch(name, seed):
        pair.decode(name, prompt_of(30, seed=seed), pair.prefill(name, prompt_of(30)))

    mismatch("first", 1)
    mismatch("second", 2)
    (line,) = error_lines(vllm_log)
    assert "the same tokenizer" in line
    assert pair.faults() == {"mismatch"}
    pair.serve("right", prompt_of(30, seed=3))
    assert not pair.faults()

    mismatch("third", 4)
    monkeypatch.setattr(faults, "_SECONDS_REMEMBERED", 0)
    pair.decode("local", prompt_of(30, seed=5), None)
    assert not pair.faults()


def test_a_healthy_pair_logs_its_addresses_and_no_alarm(make_pair, vllm_log):
    pair = make_pair(generation={"tp": 2})
    pair.serve("request", prompt_of(30))
    records = [record for record in vllm_log.records if record.name == "vllm.kvferry"]
    assert {record.levelname for record in records} == {"INFO"}
    lines = [record.getMessage() for record in records]
    for worker in pair.context.workers + pair.generation.workers:
        address = kvferry.Descriptor.parse(worker.connector.get_handshake_metadata().descriptor).address
        assert any(
            address in line and "2 layers of 4 x 32 bytes of bfloat16, 16 tokens a block" in line for line in lines
        )
    assert not re.search("fail|error|refus", "\n".join(lines), re.IGNORECASE)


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
        assert prometheus_client.REGISTRY.get_sample_value("vllm:kvferry_transfer_wire_bytes_total", labels) > 0

    gauge = "vllm:kvferry_misconfigured", {"engine": "0", "rank": "0", "code": "mismatch"}
    assert prometheus_client.REGISTRY.get_sample_value(*gauge) == 0
    pair.decode("other", prompt_of(30, seed=1), pair.prefill("other", prompt_of(30, seed=2)))
    for data in pair.generation.stats:
        metrics.observe(data)
    assert prometheus_client.REGISTRY.get_sample_value(*gauge) == 1


def test_an_unknown_option_stops_start_up():
    with pytest.raises(errors.InvalidArgumentError, match="no option 'lisen'"):
        Engine("kv_producer", lisen="127.0.0.1:0")


def test_a_secret_among_the_arguments_is_refused_and_not_logged(vllm_log, request):
    with pytest.raises(errors.UnsupportedError, match="KVFERRY_SECRET") as refusal:
        Engine("kv_producer", secrets=[SECRET])
    assert SECRET not in str(refusal.value)

    factory = logging.getLogRecordFactory()
    request.addfinalizer(lambda: logging.setLogRecordFactory(factory))
    kvferry_vllm_plugin.register()
    child = {"kv_connector": "KvferryConnector", "kv_connector_extra_config": {"secrets": [SECRET], "lease": "9s"}}
    config = KVTransferConfig("MultiConnector", kv_role="kv_both", kv_connector_extra_config={"connectors": [child]})
    _vllm.logger.info("non-default args: %s", redact_sensitive_args({"kv_transfer_config": config}))
    assert "9s" in vllm_log.text
    assert SECRET not in vllm_log.text
    assert child["kv_connector_extra_config"]["secrets"] == [SECRET]


def test_ray_gets_the_secret(monkeypatch, vllm_log):
    monkeypatch.setenv("KVFERRY_SECRET", SECRET)
    assert "KVFERRY_SECRET" in get_env_vars_to_copy()
    assert SECRET not in vllm_log.text


def test_a_later_release_runs_unless_it_lacks_a_name(make_pair, monkeypatch, vllm_log):
    monkeypatch.setattr(_vllm, "_installed", lambda: "0.99.0")
    assert make_pair().serve("request", prompt_of(30)) == 1
    assert "0.99.0 has all that it needs" in vllm_log.text
    monkeypatch.delattr(_vllm.KVConnectorBase_V1, "on_new_request")
    with pytest.raises(errors.UnsupportedError, match=r"0\.99\.0 lacks .*KVConnectorBase_V1\.on_new_request"):
        Engine("kv_producer")


def test_only_the_modules_named_after_vllm_import_it():
    sources = (ROOT / "python" / "kvferry").rglob("*.py")
    importing = [path.name for path in sources if re.search(r"^ *(from|import) vllm\b", path.read_text(), re.MULTILINE)]
    assert sorted(importing) == [f"_vllm{job}.py" for job in ("", "_cache", "_model", "_pool", "_requests")]


@pytest.mark.parametrize("page", ["docs/vllm.md", "docker/kubernetes-vllm.yaml"])
def test_the_documented_commands_configure_a_working_pair(make_pair, page):
    found = re.findall(r"--kv-transfer-config[ =]'?(\{.*?\}\})", (ROOT / page).read_text(), re.DOTALL)
    configs = [KVTransferConfig(**json.loads(text.replace("$(POD_IP)", "127.0.0.1"))) for text in found]
    assert [config.kv_role for config in configs[:2]] == ["kv_producer", "kv_consumer"]
    assert {KVConnectorFactory.get_connector_class(config) for config in configs} == {KvferryConnector}
    pair = make_pair("FF", *({**config.kv_connector_extra_config, "listen": "127.0.0.1:0"} for config in configs[:2]))
    assert pair.serve("documented", prompt_of(50)) == 1
