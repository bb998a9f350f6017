"""vLLM and SGLang in front of each other give one server's greedy tokens. It runs in vLLM's environment."""

import json
from types import SimpleNamespace

import pytest

from engines import client
from engines.servers import Vllm, has_gpu, kvferry_config
from engines.sglang_servers import MixedProxy
from sglang_cluster import BYTES_PER_TOKEN, CHUNK_TOKENS, MODEL, Servers, assert_same, counting, needs_sglang, tokens

pytest.importorskip("vllm")
pytestmark = needs_sglang

SHORT = {"max_tokens": 8, "ignore_eos": True}
CHAT = {"messages": [{"role": "user", "content": "Write one sentence about the sea."}], "max_tokens": 16}


def bodies(seed):
    prompts = [tokens(length, (seed, length)) for length in (2, 33, 2 * CHUNK_TOKENS + 5)]
    return [
        CHAT | {"stream": True},
        {"prompt": f"{seed} is a town in", **SHORT},
        *({"prompt": p, **SHORT} for p in prompts),
    ]


@pytest.fixture(scope="module")
def rig(pytestconfig):
    """One vLLM server plays both parts, and with a salt of its own it is the reference too."""
    # vLLM's CPU backend keeps its keys transposed.
    split = {"variables": {} if has_gpu() else {"KVFERRY_SPLIT_KEYS": "1"}}
    with Servers(pytestconfig, "mixed") as servers:
        flags = ["--max-model-len", 1024, "--max-num-seqs", 8, "--dtype", "float32"]
        vllm = Vllm(
            MODEL, servers.log("vllm"), cache_bytes=256 << 20, transfer=kvferry_config("kv_both"), flags=flags, **split
        )
        rig = SimpleNamespace(vllm=servers.enter_context(vllm))
        context = servers.sglang("context", "prefill", **split)
        rig.generation = servers.sglang("generation", "decode", "--page-size", 4, **split)
        rig.to_sglang = servers.front(vllm, rig.generation, MixedProxy)
        rig.to_vllm = servers.front(context, vllm, MixedProxy)
        yield rig


def check(rig, proxy, requests):
    answers = client.at_once(lambda body: client.ask(proxy, **body), requests)
    assert_same(answers, client.at_once(lambda body: client.ask(rig.vllm, **body, cache_salt="alone"), requests))


def test_sglang_in_front_of_vllm(rig):
    requests = [body | ({"logprobs": 1} if "prompt" in body else {}) for body in bodies("Oban")]
    check(rig, rig.to_vllm, requests)
    assert rig.vllm.metric("kvferry_transfers_succeeded_total", kind="fetch") == len(requests)
    assert rig.vllm.metric("kvferry_transfer_bytes_total", kind="fetch") > 2 * CHUNK_TOKENS * BYTES_PER_TOKEN
    assert rig.vllm.metric("kvferry_transfers_failed_total") == 0


def test_vllm_in_front_of_sglang(rig):
    requests = bodies("Tiree")
    with counting(rig.generation) as growth:
        check(rig, rig.to_sglang, requests)
    assert (growth["fetches"], growth["failures"]) == (len(requests), 0)
    assert growth["moved"] > 2 * CHUNK_TOKENS


def test_log_probabilities_do_not_cross_to_sglang(rig):
    with pytest.raises(RuntimeError, match="log-probabilities do not pass"):
        client.ask(rig.to_sglang, prompt="Coll", logprobs=1, **SHORT)


@pytest.mark.parametrize(
    ("change", "named"), [("prompt", "mismatch"), ("seal", "unauthenticated"), ("token", "first_token")]
)
def test_sglang_checks_what_the_proxy_brings(rig, change, named):
    prompt = tokens(10, change)
    params = client.ask(rig.vllm, prompt=prompt, max_tokens=1, kv_transfer_params={"do_remote_decode": True})
    handover = {"kv_transfer_params": params.transfer_params, "first_token": -1 if change == "token" else 5}
    if change == "seal":
        handover["kv_transfer_params"]["kvferry_seal"] = "0"
    body = {
        "prompt": prompt[::-1] if change == "prompt" else prompt,
        "custom_params": {"kvferry": json.dumps(handover)},
    }
    with pytest.raises(RuntimeError, match=named):
        client.ask(rig.generation, **body, bootstrap_host="127.0.0.1", bootstrap_port=1, bootstrap_room=1, **SHORT)
