"""A prompt runs in one process and decodes in another, with the same tokens and the same bits as in one."""

import pytest

import kvferry
from kvferry import errors
from support import PATIENCE, ROOT, Remote, environment, prompt_of, run_python

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

from kvferry.transformers import Adapter, cache_spec  # noqa: E402
from model_nodes import BLOCK_SIZE, Side, decode, in_one_process, load, next_token, reshard, spec_of  # noqa: E402

GPT2 = "openai-community/gpt2"
SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MODELS = [GPT2, SMOL, "sliding", "only-sliding", "mla"]
LINKS = {"direct": "shared-memory", "ucx-tcp": "tcp"}
PROMPT = prompt_of(53)
REUSED = 2 * BLOCK_SIZE


@pytest.fixture(scope="module")
def context():
    with Remote("model_nodes", "Side") as remote:
        yield remote


@pytest.fixture
def side():
    side = Side()
    yield side
    side.close()


@pytest.fixture(scope="module", params=MODELS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def expected(name):
    return in_one_process(load(name), PROMPT)


def connect(context, side, name, path, compression="auto"):
    context.begin("open", name, "cpu", path, compression)
    side.open(name, "cpu", path, compression)
    context.end()


@pytest.mark.parametrize(("path", "method"), [("direct", "stream"), ("ucx-tcp", "offer")])
def test_decoding_agrees_with_one_process(context, side, name, expected, path, method):
    connect(context, side, name, path)
    result, moved = side.generate(context.call(method, PROMPT), PROMPT)
    assert result == expected
    assert moved == {"path": path, "link": LINKS[path], "skipped": 0}


@pytest.mark.parametrize(("model", "least"), [(GPT2, 1.1), (SMOL, 1.1), (f"{SMOL}@bf16", 1.3)])
@pytest.mark.parametrize(("path", "method"), [("tcp", "stream"), ("ucx-tcp", "offer")])
def test_compression_changes_no_bit_and_no_token(context, side, model, least, path, method):
    prompt = prompt_of(4 * BLOCK_SIZE)
    connect(context, side, model, path, "on")
    result, _ = side.generate(context.call(method, prompt), prompt)
    assert result == in_one_process(load(model), prompt)
    assert side.shrinkage() > least


def test_a_reused_prefix_is_neither_computed_nor_moved(context, side, name):
    expected = in_one_process(load(name), PROMPT[:REUSED], PROMPT[REUSED:])
    for path in LINKS:
        connect(context, side, name, path)
        side.adapter.fetch(context.call("stream", PROMPT[:REUSED]), PROMPT[:REUSED])
        result, moved = side.generate(context.call("stream", PROMPT), PROMPT)
        assert result == expected
        assert moved["skipped"] > 0


def through_hop(context, side, name, path, spoil=False):
    connect(context, side, name, path)
    topology = {GPT2: "tp=2,pp=2", SMOL: "tp=3"}.get(name, "tp=2,pp=2")
    offers = reshard(spec_of(name), context.call("stream", PROMPT), topology, path, spoil=spoil)
    result, _ = side.generate(kvferry.Ticket.merge([offer.ticket for offer in offers]), PROMPT)
    for offer in offers:
        offer.wait().check()
    return result


@pytest.mark.parametrize("path", LINKS)
def test_a_resharding_hop_changes_nothing(context, side, name, expected, path):
    assert through_hop(context, side, name, path) == expected


def test_one_corrupted_block_fails_the_check(context, side, name, expected):
    result = through_hop(context, side, name, "direct", spoil=True)
    assert result["cache"] != expected["cache"]
    assert result["tokens"] != expected["tokens"]


@pytest.fixture
def other():
    other = Side()
    yield other
    other.close()


def test_a_layer_arrives_before_the_next_is_computed(side, other):
    for each in (side, other):
        each.open("sliding", "cpu", "ucx-tcp")
    arrived = []
    with side.adapter.stream("early", PROMPT) as cache:
        sequence = other.manager.allocate(PROMPT, for_fetch=True)
        fetch = other.node.fetch(cache.transfer.ticket, sequence.blocks())

        def before_third_layer(*_):
            arrived.extend([fetch.wait_for_layer(1, PATIENCE), fetch.wait_for_layer(2, 0)])

        with side.model.model.layers[2].register_forward_pre_hook(before_third_layer):
            first = next_token(side.model, PROMPT, cache)
    assert arrived == [True, False]
    fetch.wait().check()
    assert decode(other.model, other.adapter.restore(sequence), first) == side.reference(PROMPT)


@pytest.mark.parametrize("length", [1, 23, 24, 53])
def test_a_prompt_streams_in_chunks(side, other, length):
    for each in (side, other):
        each.open("sliding", "cpu", "auto")
    prompt = PROMPT[:length]
    chunks = [prompt[begin : begin + 20] for begin in range(0, length, 20)]
    with side.adapter.stream("chunks", prompt) as cache:
        cache.payload = str([next_token(side.model, chunk, cache) for chunk in chunks][-1]).encode()
    assert other.generate(cache.transfer.ticket, prompt)[0] == side.reference(*chunks)


@pytest.mark.parametrize(("run", "message"), [(PROMPT[:9], "has 9 of 53"), ([*PROMPT, 1], "ran over 54 tokens")])
def test_a_stream_of_the_wrong_length_is_cancelled(side, run, message):
    side.open("llama", "cpu", "auto")
    with pytest.raises(errors.InvalidArgumentError, match=message), side.adapter.stream("wrong", PROMPT) as cache:
        next_token(side.model, run, cache)
    assert isinstance(cache.transfer.wait().error, errors.CancelledError)
    blocks = side.manager.stats().blocks
    assert blocks.free == blocks.total


def test_bad_input_is_refused(side, other):
    side.open("llama", "cpu", "auto")
    other.open("mla", "cpu", "auto")
    cache = transformers.DynamicCache(config=side.model.config)
    with pytest.raises(errors.InvalidArgumentError, match="holds 0 tokens, not 53"):
        side.adapter.offer("empty", PROMPT, cache)
    for number in range(4):
        cache.update(torch.zeros(2, 4, 53, 32), torch.zeros(2, 4, 53, 32), number)
    with pytest.raises(errors.InvalidArgumentError, match=r"shape \(2, 4, 53, 32\)"):
        side.adapter.offer("batch", PROMPT, cache)
    with pytest.raises(errors.InvalidArgumentError, match="not made from this manager"):
        Adapter(side.model, side.manager, other.node)
    with pytest.raises(errors.MismatchError):
        other.generate(side.stream(PROMPT), PROMPT)

    config = transformers.MambaConfig(vocab_size=16, hidden_size=8, num_hidden_layers=1)
    with pytest.raises(errors.UnsupportedError):
        cache_spec(transformers.MambaForCausalLM(config))


def test_the_example_prints_what_one_process_generates():
    example = ROOT / "examples" / "disaggregated_generate.py"
    source = (
        f"import os, sys; os.execv(sys.executable, [sys.executable, '{example}', 'Name a colour.', '--max-tokens=8'])"
    )
    output = run_python(source, env=environment(CUDA_VISIBLE_DEVICES="")).stdout

    tokenizer = transformers.AutoTokenizer.from_pretrained(SMOL)
    chat = [{"role": "user", "content": "Name a colour."}]
    inputs = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_dict=True, return_tensors="pt")
    answer = load(SMOL).generate(**inputs, max_new_tokens=8, do_sample=False)[0, inputs["input_ids"].shape[1] :]
    assert f"\n{tokenizer.decode(answer, skip_special_tokens=True)}\n" in output
    assert "Time to first token" in output
    assert "Transfer's share" in output
