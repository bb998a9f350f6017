"""Adapters and weights that change while the servers run."""

import json
import urllib.request

import pytest
import torch
from safetensors.torch import save_file

from cluster import PATIENCE, assert_same
from engines import client, models
from engines.servers import http


@pytest.fixture(scope="module")
def live_pair(cluster):
    with (
        cluster.serve("live-context", "kv_producer", live=True) as context,
        cluster.serve("live-generation", "kv_consumer", live=True) as generation,
    ):
        yield cluster.pair(context, generation)


def call(server, route, **body):
    request = urllib.request.Request(
        server.url + route, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    http.open(request, timeout=PATIENCE).close()


def is_fetched(pair, seed, **options):
    """Either way, the answer is the generation server's own."""
    body = {"prompt": models.words(100, seed), "max_tokens": 8, "ignore_eos": True, "logprobs": 1, **options}
    with pair.counting() as growth:
        answer = pair.ask(**body)
    assert_same([answer], [client.ask(pair.generation, **body, cache_salt="alone")])
    assert growth["fetches"] + growth["failures"] == 1
    return growth["fetches"] == 1


def write_adapter(folder, seed):
    folder.mkdir(exist_ok=True)
    config = {"peft_type": "LORA", "r": 8, "lora_alpha": 8, "target_modules": ["o_proj"]}
    (folder / "adapter_config.json").write_text(json.dumps(config))
    generator, hidden = torch.Generator().manual_seed(seed), models.SMALL["hidden_size"]
    name = "base_model.model.model.layers.0.self_attn.o_proj.lora_{}.weight"
    shapes = {name.format("A"): (8, hidden), name.format("B"): (hidden, 8)}
    tensors = {name: torch.randn(shape, generator=generator) / 8 for name, shape in shapes.items()}
    save_file(tensors, folder / "adapter_model.safetensors")
    return str(folder)


def test_an_adapter_is_known_by_its_content(cluster, live_pair):
    def load(server, folder, seed):
        path = write_adapter(cluster.folder / folder, seed)
        call(server, "/v1/load_lora_adapter", lora_name="tuned", lora_path=path, load_inplace=True)

    load(live_pair.context, "context-adapter", 1)
    load(live_pair.generation, "generation-adapter", 1)
    assert is_fetched(live_pair, "copies", model="tuned")
    load(live_pair.generation, "generation-adapter", 2)
    assert not is_fetched(live_pair, "rolling", model="tuned")
    load(live_pair.context, "context-adapter", 2)
    assert is_fetched(live_pair, "rolled", model="tuned")


def test_reloaded_weights_need_a_common_version(cluster, live_pair):
    newer = {"weights_path": str(models.write_small(cluster.folder / "newer", seed=2))}
    assert is_fetched(live_pair, "before")
    for server in (live_pair.context, live_pair.generation):
        call(server, "/collective_rpc", method="reload_weights", kwargs=newer)
        assert not is_fetched(live_pair, server.url)
    for server in (live_pair.context, live_pair.generation):
        call(server, "/update_weight_version", new_version="2")
    assert is_fetched(live_pair, "after")
