"""vLLM and transformers describe a dense model's cache alike. tests/engines has SGLang, and real servers."""

import json

import pytest

import kvferry
from kvferry import errors
from support import PATIENCE, SMALL, prompt_of

pytest.importorskip("vllm")

import torch
import transformers

from kvferry.transformers import Adapter, cache_spec
from vllm_engine import default_model
from vllm_model import HEAD_SIZE, KV_HEADS, prefix_digests

PROMPT = prompt_of(50)


def fetch_into_transformers(pair, revision):
    settings = json.loads(default_model(2).hf_config.to_json_string()) | {"intermediate_size": 16}
    config = transformers.AutoConfig.for_model(**settings)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    manager = kvferry.KvCacheManager(cache_spec(model, revision=revision), tokens=256)
    ticket = pair.prefill("request", PROMPT)["kvferry_ticket"]
    pair.context.step()  # Its workers make the offer.
    with kvferry.Transceiver(manager.layout, timeout=PATIENCE, **SMALL) as node:
        return Adapter(model, manager, node).fetch(ticket, PROMPT)


@pytest.mark.parametrize("context", [{}, {"tp": 2, "order": "LBHNC"}])
def test_transformers_gets_the_keys_and_values_of_vllm(make_pair, context):
    cache, outcome = fetch_into_transformers(make_pair(context=context | {"revision": "one"}), "one")
    assert outcome.vouched
    for number, layer in enumerate(cache.layers):
        # The stand-in's cell, which is K and then V, as 32-bit words.
        digests = torch.tensor(prefix_digests(PROMPT)) + number * 7919
        cells = digests[None, :, None] * 101 + torch.arange(KV_HEADS)[:, None, None] * 1000 + torch.arange(HEAD_SIZE)
        assert torch.equal(torch.cat([layer.keys[0], layer.values[0]], dim=2).view(torch.int32), cells.int())


def test_only_a_revision_vouches_for_weights_that_are_sampled_in_different_ways(make_pair):
    with pytest.raises(errors.MismatchError, match=r"weights \(loaded\).*same revision"):
        fetch_into_transformers(make_pair(), "")


def test_a_model_type_whose_keys_may_differ_keeps_to_its_engine(make_pair, monkeypatch):
    monkeypatch.setattr("kvferry._model_spec._PORTABLE_MODELS", frozenset())
    with pytest.raises(errors.MismatchError, match=r"cannot cross.*'vLLM'.*'transformers'"):
        fetch_into_transformers(make_pair(context={"revision": "one"}), "one")


def test_split_keys_are_refused_for_a_backend_that_does_not_transpose_them(make_pair, monkeypatch):
    monkeypatch.setenv("KVFERRY_SPLIT_KEYS", "1")
    with pytest.raises(errors.UnsupportedError, match="only for the CPU backend"):
        make_pair()
