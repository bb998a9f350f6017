"""Servers that die, and pairs that do not belong together."""

import os
import subprocess
import sys

import pytest

from cluster import assert_same, moved, wait_for, worker_addresses
from engines import client, models
from engines.models import words
from engines.servers import Vllm, free_port, kvferry_config

COMPLETION = {"max_tokens": 16, "ignore_eos": True, "logprobs": 1}


def doctor(*servers, **variables):
    peers = [f"--peer={worker_addresses(server)[0]}" for server in servers]
    command = [sys.executable, "-m", "kvferry", "doctor", *peers]
    return subprocess.run(command, env=os.environ | variables, capture_output=True, text=True, timeout=300)


def test_doctor_checks_a_pair(pair):
    result = doctor(pair.context, pair.generation)
    assert result.returncode == 0, result.stdout + result.stderr
    result = doctor(pair.context, pair.generation, KVFERRY_SECRET="another secret of enough bytes")
    assert result.returncode != 0
    assert "KVFERRY_SECRET" in result.stdout


def test_other_weights_under_the_same_name(cluster, servers, alone):
    other = cluster.serve("other-weights", "kv_producer", model=models.write_small(cluster.folder / "other", seed=1))
    with other:
        pair = cluster.pair(other, servers["default"])
        body = COMPLETION | {"prompt": words(100, "other weights")}
        assert client.ask(other, **body).choices[0].text != client.ask(alone, **body).choices[0].text
        assert_same([pair.ask(**body)], [client.ask(alone, **body)])
        assert pair.generation.metric("kvferry_misconfigured", code="mismatch") == 1
        errors = [line for line in pair.generation.log.read_text().splitlines() if "ERROR" in line]
        assert any("differ in weights" in line for line in errors)
        result = doctor(other, pair.generation)
        assert result.returncode != 0
        assert "differ in weights" in result.stdout


def test_either_side_is_killed_and_started_again(cluster, alone):
    # A short lease, since only that frees what a dead peer had a claim on.
    options = {"listen": f"127.0.0.1:{free_port()}", "lease": "10s"}
    context, generation = (
        cluster.serve("doomed-context", "kv_producer", **options),
        cluster.serve("doomed", "kv_consumer"),
    )
    pair = cluster.pair(context, generation)

    def body(seed):
        return COMPLETION | {"prompt": words(200, f"killed {seed}")}

    def check_fetch(seed):
        with pair.counting() as growth:
            assert_same([pair.ask(**body(seed))], [client.ask(alone, **body(seed))])
        assert growth["tokens moved"] == moved(200)

    def check_recompute(seed, params):
        assert_same(
            [client.ask(generation, **body(seed), kv_transfer_params=params)], [client.ask(alone, **body(seed))]
        )

    check_fetch("before")
    orphans = {seed: pair.prefill(**body(seed)) for seed in ("dead", "stale")}
    context.kill()
    check_recompute("dead", orphans["dead"])
    pair = cluster.pair(cluster.serve("new-context", "kv_producer", port=context.port, **options), generation)
    check_recompute("stale", orphans["stale"])
    assert generation.metric("kvferry_transfers_failed_total") == 2
    assert generation.metric("kvferry_transfers_failed_total", code="stale_ticket") == 1
    assert generation.metric("kvferry_misconfigured") == 0
    check_fetch("between")

    with client.post(
        pair.router, prompt=words(200, "running"), max_tokens=1500, ignore_eos=True, stream=True
    ) as running:
        assert running.readline()
        pair.prefill(**body("unclaimed"))
        generation.kill()
    wait_for(lambda: pair.context.metric("kv_cache_usage_perc") == 0, "the lease to end")
    pair = cluster.pair(pair.context, cluster.serve("new-generation", "kv_consumer", port=generation.port))
    check_fetch("after")
    pair.context.stop()
    pair.generation.stop()


def test_a_secret_among_the_arguments_stays_out_of_the_log(cluster):
    secret = "a-secret-on-the-command-line"
    transfer = kvferry_config("kv_producer", secrets=[secret])
    with Vllm(cluster.model, cluster.folder / "refused.log", cache_bytes=1 << 26, transfer=transfer) as server:
        with pytest.raises(RuntimeError, match="did not start"):
            server.wait_until_ready()
        log = server.log.read_text()
    assert "non-default args" in log
    assert "set KVFERRY_SECRET" in log
    assert secret not in log
