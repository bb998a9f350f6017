"""The adapter never gives a request the cache of other weights or of other input."""

import copy

import pytest

import kvferry
from kvferry import errors
from support import PATIENCE, SMALL, prompt_of

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from kvferry.transformers import Adapter, cache_argument, cache_spec  # noqa: E402
from model_nodes import Side, in_one_process, load, next_token  # noqa: E402

PROMPT = prompt_of(53)


@pytest.fixture
def start():
    sides = []

    def start(model, revision=""):
        sides.append(side := Side())
        side.model = model
        side.manager = kvferry.KvCacheManager(cache_spec(model, revision=revision), tokens=512)
        side.node = kvferry.Transceiver(side.manager.layout, lease=PATIENCE, timeout=PATIENCE, **SMALL)
        side.adapter = Adapter(model, side.manager, side.node)
        return side

    yield start
    for side in sides:
        side.close()


def llama(**overrides):
    """The same weights whatever the overrides."""
    config = copy.deepcopy(load("llama").config)
    config.update(overrides)
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    model.load_state_dict(load("llama").state_dict())
    return model


def tune(model):
    """Through `.data`, which PyTorch's version counters do not see."""
    model.model.layers[1].self_attn.k_proj.weight.data.mul_(1.5)
    return model


def moved(context, generation, prompt=PROMPT):
    return generation.generate(context.stream(prompt), prompt)[0]


def test_a_saved_and_reloaded_model_is_the_same(start, tmp_path):
    llama().save_pretrained(tmp_path, max_shard_size="200KB")
    reloaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, attn_implementation="eager")
    assert moved(start(llama()), start(reloaded)) == in_one_process(llama(), PROMPT)


def test_every_tensor_is_in_the_identity():
    model = llama()
    seen = {cache_spec(model).identity["weights (loaded)"]}
    for parameter in model.parameters():
        parameter.data.add_(1e-3)
        seen.add(cache_spec(model).identity["weights (loaded)"])
    assert len(seen) == len(list(model.parameters())) + 1


def test_a_fine_tune_is_refused_unless_a_revision_allows_it(start):
    with pytest.raises(errors.MismatchError, match=r"differ in weights \(loaded\)"):
        moved(start(llama()), start(tune(llama())))
    result = moved(start(llama(), "r1"), start(tune(llama()), "r1"))
    assert result["cache"] == in_one_process(llama(), PROMPT)["cache"]


def test_another_rope_is_refused_whatever_the_revision(start):
    other = llama(rope_parameters={"rope_type": "default", "rope_theta": 5e5})
    with pytest.raises(errors.MismatchError, match="rope theta: context has '10000', generation has '500000'"):
        moved(start(llama(), "r1"), start(other, "r1"))


@pytest.mark.parametrize("method", ["stream", "offer"])
def test_weights_that_change_in_place_are_followed(start, method):
    context, generation = start(llama()), start(llama())
    offer = getattr(context, method)
    before = generation.generate(offer(PROMPT), PROMPT)[0]
    tune(context.model)
    with pytest.raises(errors.MismatchError, match="weights"):
        generation.generate(offer(PROMPT[::-1]), PROMPT[::-1])
    tune(generation.model)
    after, how = generation.generate(offer(PROMPT), PROMPT)
    assert before != after == in_one_process(tune(llama()), PROMPT)
    assert how["skipped"] == 0


def test_weights_that_change_within_a_request_fail_it(start):
    context, generation = start(llama()), start(llama())
    sequence = generation.adapter.allocate(PROMPT)
    generation.node.fetch(context.stream(PROMPT), sequence.blocks()).wait().check()
    assert generation.adapter.restore(sequence).get_seq_length() == len(PROMPT)
    tune(generation.model)
    with pytest.raises(errors.MismatchError, match="weights"):
        generation.adapter.restore(sequence)
    with pytest.raises(errors.MismatchError, match="weights"), context.adapter.stream("late", PROMPT[::-1]) as cache:
        next_token(tune(context.model), PROMPT[::-1], cache)


def test_peft_adapters_count_while_they_apply(start):
    peft = pytest.importorskip("peft")

    def adapted():
        model = llama()
        torch.manual_seed(1)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["k_proj"], init_lora_weights=False)
        return peft.get_peft_model(model, config).eval()

    context, generation = start(adapted()), start(adapted())
    assert moved(context, generation) == in_one_process(adapted(), PROMPT) != in_one_process(llama(), PROMPT)
    with context.model.disable_adapter():
        with pytest.raises(errors.MismatchError, match="adapters"):
            moved(context, generation, PROMPT[::-1])
        with generation.model.disable_adapter():
            assert moved(context, generation) == in_one_process(llama(), PROMPT)
    with pytest.raises(errors.MismatchError, match="weights"):
        moved(start(llama()), start(adapted().merge_and_unload()))


@pytest.mark.parametrize(
    "rope",
    [
        {"rope_type": "dynamic", "factor": 4.0},
        {
            "rope_type": "longrope",
            "factor": 1.0,
            "short_factor": [1.0] * 16,
            "long_factor": [4.0] * 16,
            "original_max_position_embeddings": 40,
        },
    ],
)
def test_a_prefix_is_not_reused_where_rope_follows_the_length(start, rope):
    def model():
        return llama(max_position_embeddings=40, rope_parameters={"rope_theta": 1e4, **rope})

    context, generation = start(model()), start(model())
    moved(context, generation, PROMPT[:33])
    assert moved(context, generation) == in_one_process(model(), PROMPT)


def run(side, cache, **inputs):
    with torch.no_grad():
        side.model(use_cache=True, **inputs, **{cache_argument(side.model): cache})


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"input_ids": torch.tensor([PROMPT[::-1]])}, "other tokens"),
        ({"input_ids": None, "inputs_embeds": torch.ones(1, 53, 64)}, "inputs_embeds.*input_key"),
        ({"position_ids": torch.arange(7, 60)[None]}, "position_ids.*input_key"),
        ({"attention_mask": torch.arange(53)[None] > 3}, "attention_mask.*input_key"),
    ],
)
def test_a_stream_refuses_input_that_it_was_not_told_of(start, inputs, message):
    side = start(llama())
    with pytest.raises(errors.InvalidArgumentError, match=message), side.adapter.stream("other", PROMPT) as cache:
        run(side, cache, **{"input_ids": torch.tensor([PROMPT]), **inputs})
    assert side.manager.cached_tokens(PROMPT) == 0


def test_a_stream_takes_what_generate_passes(start):
    context, generation = start(llama()), start(llama())
    with context.adapter.stream("generate", torch.tensor(PROMPT)) as cache:
        inputs = {"attention_mask": torch.ones(1, 53, dtype=torch.long), cache_argument(context.model): cache}
        output = context.model.generate(torch.tensor([PROMPT]), max_new_tokens=1, do_sample=False, **inputs)
        cache.payload = str(int(output[0, -1])).encode()
    assert generation.generate(cache.transfer.ticket, PROMPT)[0] == in_one_process(llama(), PROMPT)


def test_a_stream_that_was_cut_short_is_cancelled(start):
    side = start(llama())

    def go_back(cache):
        next_token(side.model, PROMPT[:20], cache)
        cache.crop(-10)
        next_token(side.model, PROMPT[10:43], cache)

    with pytest.raises(errors.InvalidArgumentError, match="cut to 10"), side.adapter.stream("cut", PROMPT) as cache:
        go_back(cache)


def test_input_keys_keep_embeddings_apart(start):
    context, generation = start(llama()), start(llama())

    def stream(key, seed):
        embeddings = torch.randn(1, 53, 64, generator=torch.Generator().manual_seed(seed))
        with context.adapter.stream(kvferry.new_transfer_id(), PROMPT, input_key=key) as cache:
            assert cache.get_seq_length() == 0
            run(context, cache, inputs_embeds=embeddings)
        return cache

    for seed, key in enumerate(["cat", "dog"]):
        sent = stream(key, seed)
        fetched, _ = generation.adapter.fetch(sent.transfer.ticket, PROMPT, input_key=key)
        assert torch.equal(fetched.layers[3].keys, sent.layers[3].keys)
    with pytest.raises(errors.MismatchError, match="input"):
        generation.adapter.fetch(stream("bird", 2).transfer.ticket, PROMPT)


def test_image_placeholders_need_an_input_key(start):
    side = start(llama(image_token_id=PROMPT[5]))
    for method in (side.stream, side.offer):
        with pytest.raises(errors.InvalidArgumentError, match="placeholders for image input"):
            method(PROMPT)
