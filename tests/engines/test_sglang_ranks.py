"""Real SGLang servers of several ranks each, with a small random model: two pipeline stages feed two TP ranks."""

import json
from types import SimpleNamespace

import pytest

from cluster import wait_for
from engines import client, models
from sglang_cluster import ADMIN_KEY, CHUNK_TOKENS, Servers, assert_same, counting, needs_sglang, post, wait_until_idle

pytestmark = needs_sglang

SHORT = {"max_tokens": 6, "ignore_eos": True, "logprobs": 1}


@pytest.fixture(scope="module")
def rig(pytestconfig):
    with Servers(pytestconfig, "sglang-ranks") as servers:
        model = models.write_small(servers.folder / "model")

        def serve(name, mode=None, *flags):
            return servers.sglang(name, mode, *flags, "--admin-api-key", ADMIN_KEY, model=model)

        rig = SimpleNamespace(folder=servers.folder, alone=serve("alone"))
        rig.context = serve("context", "prefill", "--pp-size", 2)
        rig.generation = serve("generation", "decode", "--tp-size", 2, "--page-size", 4)
        rig.router = servers.front(rig.context, rig.generation)
        rig.alone.wait_until_ready()
        yield rig


def check(rig, lengths):
    bodies = [{"prompt": models.words(length, length), **SHORT} for length in lengths]
    with counting(rig.generation) as growth:
        answers = client.at_once(lambda body: client.ask(rig.router, **body), bodies)
    assert_same(answers, client.at_once(lambda body: client.ask(rig.alone, **body), bodies))
    assert (growth["fetches"], growth["failures"]) == (2 * len(bodies), 0)


def test_unequal_topologies(rig):
    check(rig, [1, 9, CHUNK_TOKENS, 3 * CHUNK_TOKENS + 5])


def test_nothing_moves_between_a_live_update_of_one_side_and_the_other(rig):
    update = {"model_path": str(models.write_small(rig.folder / "updated", seed=1)), "weight_version": "2"}
    for server in (rig.alone, rig.context):
        wait_until_idle(server)
        assert json.loads(post(server, "/update_weights_from_disk", **update))["success"]
    # The first rank answers the client, and SGLang ends its fetch if the second's is refused sooner.
    with pytest.raises(RuntimeError, match=r"the same weight version|failed on another rank"):
        client.ask(rig.router, prompt=models.words(20, 0), **SHORT)
    wait_for(lambda: "the same weight version" in rig.generation.log.read_text(), "the cause in the log")
    assert rig.generation.metric("kvferry_misconfigured", code="mismatch") > 0

    wait_until_idle(rig.generation)
    assert json.loads(post(rig.generation, "/update_weights_from_disk", **update))["success"]
    check(rig, [20])
    assert rig.generation.metric("kvferry_misconfigured") == 0
