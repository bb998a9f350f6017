"""Specs, sizing, tensors and the block manager."""

import gc
import pickle
import weakref

import numpy
import pytest

import kvferry
from kvferry import errors
from paged import BLOCK_SIZE, BLOCKS, HEAD_SIZE, HEADS, LAYERS, SPEC, blocks
from support import SMALL, prompt_of

SHAPE = (BLOCKS, HEADS, BLOCK_SIZE, HEAD_SIZE)


def arrays():
    return [numpy.zeros(SHAPE, numpy.float32) for _ in range(2 * LAYERS)]


def test_sizing_matches_the_geometry():
    spec = kvferry.CacheSpec.from_model("llama-3.1-8b", "bf16", revision="r1")
    assert kvferry.size_of(spec).bytes_for(8192) == 32 * 2 * 8 * 128 * 2 * 8192
    assert kvferry.size_of(spec, "tp=4,pp=2", rank=7).bytes_per_token == 16 * 2 * 2 * 128 * 2
    shard = kvferry.Shard.of(spec, kvferry.Topology(tp=4, pp=2), 7)
    assert (shard.layers, shard.groups[0].heads) == (range(16, 32), [range(6, 8)] * 2)
    assert kvferry.CacheSpec.from_json(spec.to_json()) == spec != kvferry.CacheSpec.from_model("llama-3.1-8b", "bf16")
    assert kvferry.KvCacheManager.capacity_for(spec, capacity="1GiB", staging_bytes=0).tokens == 8192


def test_equal_values_are_one_key():
    def values():
        spec = kvferry.CacheSpec.from_model("gpt2")
        descriptor = kvferry.Descriptor("127.0.0.1:7400", topology="tp=2")
        ticket = kvferry.Ticket("id", 1, [descriptor])
        return [spec, spec.groups[0], spec.groups[0].parts[0], descriptor, descriptor.topology, ticket]

    assert len({*values(), *values()}) == 6


def test_cross_tokens_size_the_cross_group():
    parts = [kvferry.PartSpec("k", 1, 16, "bf16")]
    groups = [kvferry.GroupSpec("self", [0], parts), kvferry.GroupSpec("cross", [0], parts, retention="cross")]
    manager = kvferry.KvCacheManager(kvferry.CacheSpec(1, groups), tokens=64, request_tokens=64, cross_tokens=4096)
    assert manager.capacity.blocks == [4, 256]
    assert len(manager.allocate(64, cross_tokens=4096).tables()[1].ids) == 256


@pytest.mark.parametrize("path", ["auto", "ucx-tcp"])
@pytest.mark.parametrize("dtype", ["float32", "float16", "bfloat16", "float8_e4m3fn", "int8"])
def test_torch_tensors_move_by_their_own_strides(dtype, path):
    torch = pytest.importorskip("torch")
    dtype = getattr(torch, dtype)
    spec = kvferry.CacheSpec.attention(LAYERS, HEADS, HEAD_SIZE, dtype)
    # Token-major with K and V side by side and padded pages, into head-major with another block size.
    source = torch.randint(256, (LAYERS, 8, 16 + 1, HEADS, 2, HEAD_SIZE * dtype.itemsize), dtype=torch.uint8)
    target = torch.zeros((8, LAYERS, 2, HEADS, 8, HEAD_SIZE * dtype.itemsize), dtype=torch.uint8)
    sent = [source[layer, :, :16, :, part].transpose(1, 2) for layer in range(LAYERS) for part in range(2)]
    received = [target[:, layer, part] for layer in range(LAYERS) for part in range(2)]

    with (
        kvferry.Transceiver(kvferry.Layout(spec, [t.view(dtype) for t in sent]), path=path, **SMALL) as sender,
        kvferry.Transceiver(kvferry.Layout(spec, [t.view(dtype) for t in received]), path=path, **SMALL) as receiver,
    ):
        ticket = sender.offer("strided", kvferry.Blocks(32, [torch.tensor([5, 2])])).ticket
        receiver.fetch(ticket, kvferry.Blocks(32, [[7, 0, 3, 1]])).wait().check()
    for before, after in zip(sent, received, strict=True):
        assert torch.equal(torch.cat(list(before[[5, 2]]), dim=1), torch.cat(list(after[[7, 0, 3, 1]]), dim=1))
        assert not after[[2, 4, 5, 6]].any()


@pytest.mark.parametrize("dtype", ["bfloat16", "float8_e4m3fn"])
def test_the_pool_is_shared_with_both_frameworks_and_outlives_its_manager(dtype):
    torch = pytest.importorskip("torch")
    manager = kvferry.KvCacheManager(kvferry.CacheSpec.attention(LAYERS, HEADS, HEAD_SIZE, dtype), blocks=[BLOCKS])
    typed = torch.from_dlpack(manager.layout.tensors()[1][0])
    raw = numpy.from_dlpack(manager.layout.tensors(raw=True)[1][0])
    del manager
    gc.collect()
    assert (typed.shape, typed.dtype) == (SHAPE, getattr(torch, dtype))
    value = torch.arange(HEAD_SIZE).to(typed.dtype)
    typed[3, 1, 2] = value
    assert raw[3, 1, 2].tobytes() == value.view(torch.uint8).numpy().tobytes()


def test_tensors_live_as_long_as_the_transceiver_is_open(sender):
    tensors = arrays()
    watched = weakref.ref(tensors[0])
    receiver = kvferry.Transceiver(kvferry.Layout(SPEC, tensors), **SMALL)
    del tensors
    gc.collect()
    receiver.fetch(sender.offer("kept", blocks(4)).ticket, blocks(9)).wait().check()
    assert numpy.array_equal(watched()[9], sender.pages[0, 0, 4])
    receiver.close()
    assert watched() is None


def read_only(array):
    array.flags.writeable = False
    return array


def overlapping(array):
    return numpy.lib.stride_tricks.as_strided(array, strides=(array.strides[0] // 2, *array.strides[1:]))


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda array: array[0], "has 3 dimensions"),
        (lambda array: array[:, :2], "has 2 heads, but this rank holds 4"),
        (lambda array: array[..., :4], "has 16 bytes for each head and token, not 32"),
        (lambda array: array[:9], "has 9 blocks of 16 tokens"),
        (lambda array: array[:0], "size 0"),
        (lambda array: array.astype(numpy.float16), "holds fp16, not fp32"),
        (lambda array: array.view(numpy.int32), "not fp32"),
        (lambda array: array[::-1], "negative stride"),
        (numpy.asfortranarray, "not contiguous"),
        (read_only, "read-only"),
        (overlapping, "overlap"),
        (lambda array: None, "is a NoneType"),
    ],
)
def test_a_wrong_tensor_is_named(spoil, message):
    tensors = arrays()
    tensors[3] = spoil(tensors[3])
    with pytest.raises(errors.InvalidArgumentError, match=message):
        kvferry.Layout(SPEC, tensors)


def test_wrong_sets_of_tensors_are_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(ValueError, match="needs 4 tensors"):
        kvferry.Layout(SPEC, arrays()[:3])
    with pytest.raises(ValueError, match="overlaps another"):
        kvferry.Layout(SPEC, arrays()[:1] * 4)
    with pytest.raises(ValueError, match="DLPack"):
        kvferry.Layout(SPEC, [torch.zeros(SHAPE, device="meta")] * 4)
    with pytest.raises(ValueError, match="overlap"):
        kvferry.Layout(SPEC, [torch.zeros(SHAPE[1:]).expand(SHAPE) for _ in range(4)])


def test_sequences_reuse_prefixes_and_give_blocks_back():
    manager = kvferry.KvCacheManager(SPEC, blocks=[8], block_size=16)
    prompt = prompt_of(40)
    with manager.allocate(prompt) as first:
        first.mark_computed()
        shared = first.tables()[0].ids[:2]
    assert (manager.cached_tokens(prompt), manager.cached_tokens(prompt, salt="other")) == (32, 0)

    second = manager.allocate(numpy.array(prompt))
    assert (second.cached_tokens, second.tables()[0].ids[:2]) == (32, shared)
    second.mark_computed()
    second.append([1] * 10)
    second.truncate(45)
    assert second.fork().tokens == 45
    with pytest.raises(errors.OutOfMemoryError) as caught:
        manager.allocate(8 * 16)
    assert (caught.value.code, caught.value.remedy) == ("out_of_memory", "retry")

    pin = second.blocks()
    assert pin.token_hash == kvferry.hash_tokens([*prompt, *[1] * 5])
    second.release()
    with pytest.raises(errors.InvalidArgumentError, match="released"):
        second.tables()
    assert manager.stats().blocks.pinned == 3
    del pin
    assert manager.stats().blocks.pinned == manager.stats().blocks.used == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"token": 5}, "no option 'token'"),
        ({"tokens": -1}, "cannot use tokens=-1"),
        ({"capacity": "lots"}, "cannot use capacity='lots'"),
        ({"tokens": 64, "memory": "tpu"}, "cannot use memory='tpu'"),
    ],
)
def test_a_wrong_option_is_named(options, message):
    with pytest.raises(errors.InvalidArgumentError, match=message):
        kvferry.KvCacheManager(SPEC, **options)


def test_a_ticket_travels_as_text_and_never_as_a_pickle(sender):
    ticket = sender.offer("text", blocks(1)).ticket
    assert kvferry.Ticket.parse(str(ticket)) == ticket
    with pytest.raises(TypeError):
        pickle.dumps(ticket)
