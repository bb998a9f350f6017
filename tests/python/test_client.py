"""The server client, against two context ranks and four generation ranks."""

import socket

import numpy
import pytest

import kvferry
from kvferry import errors
from kvferry.client import Client, ClientGroup
from servers import serving
from support import PATIENCE, prompt_of

TOKENS = 40


@pytest.fixture(scope="module")
def urls():
    with serving("context", 2) as context, serving("generation", 4) as generation:
        yield context, generation


@pytest.fixture
def context(urls):
    return ClientGroup(urls[0])


@pytest.fixture
def generation(urls):
    return ClientGroup(urls[1])


def cache_of(seed):
    """Layer, part, head, token, element."""
    return numpy.random.default_rng(seed).random((2, 2, 4, TOKENS, 8), numpy.float32)


def upload(group, prompt, cache):
    request = group.allocate(prompt)
    for rank, sequence, shard in zip(group.ranks, request, numpy.split(cache, 2, axis=2), strict=True):
        rank.put(sequence.id, numpy.ascontiguousarray(shard))
    return request


def download(group, request):
    shards = [rank.get(sequence.id) for rank, sequence in zip(group.ranks, request, strict=True)]
    return numpy.concatenate([numpy.frombuffer(shard, numpy.float32).reshape(2, 2, 1, -1, 8) for shard in shards], 2)


def test_a_request_fans_out_and_its_prefix_is_reused(context, generation):
    prompt, cache = prompt_of(TOKENS), cache_of(0)
    for reused in (0, 32):
        offered = upload(context, prompt, cache)
        ticket = context.offer(offered, payload=b"\0first")
        generation.renew(ticket)
        fetched = generation.wait(generation.fetch(str(ticket), tokens=prompt), PATIENCE)
        assert {(rank.state, rank.cached_tokens, rank.fetch.payload) for rank in fetched} == {
            ("ready", reused, b"\0first")
        }
        assert numpy.array_equal(download(generation, fetched), cache)
        assert all(rank.offer.ok for rank in context.wait_for_offer(offered, PATIENCE))
        context.remove(offered)
        generation.remove(fetched)


def test_the_generation_side_can_go_first_into_attached_pools(context, generation):
    cache = cache_of(1)
    ticket = context.ticket(kvferry.new_transfer_id(), TOKENS)
    fetching = generation.fetch(ticket)
    layouts = [rank.attach() for rank in context.ranks]
    request = context.allocate(TOKENS)
    assert context.offer(request, transfer=ticket.id, streaming=True, delete_when_done=True) == ticket

    tokens = numpy.arange(TOKENS)
    for layer in range(2):
        for layout, sequence, shard in zip(layouts, request, numpy.split(cache, 2, axis=2), strict=True):
            blocks = numpy.array(sequence.tables[0].ids)[tokens // 16]
            for part, values in zip(layout.tensors()[layer], shard[layer], strict=True):
                numpy.from_dlpack(part)[blocks, :, tokens % 16] = values.transpose(1, 0, 2)
        context.mark_ready(request, layers=layer)
    fetched = generation.wait(fetching, PATIENCE)
    assert numpy.array_equal(download(generation, fetched), cache)
    generation.remove(fetched)
    with context.ranks[0] as rank:
        assert rank.attached
    assert not rank.attached


def test_a_release_ends_the_offers(context, generation):
    request = upload(context, TOKENS, cache_of(2))
    generation.release(context.offer(request, lease=2 * PATIENCE))
    assert [(rank.offer.ok, rank.offer.bytes) for rank in context.wait_for_offer(request, PATIENCE)] == [(True, 0)] * 2
    context.remove(request)


def test_a_failure_on_one_rank_leaves_nothing_on_the_others(urls):
    healthy = Client(urls[0][0])
    before = healthy.status()["blocks"]
    # Bound but not listening, so that nothing else can have the port.
    with socket.socket() as dead:
        dead.bind(("127.0.0.1", 0))
        with pytest.raises(errors.UnreachableError):
            ClientGroup([urls[0][0], f"127.0.0.1:{dead.getsockname()[1]}"]).allocate(TOKENS)
    assert healthy.status()["blocks"] == before


def test_the_servers_errors_are_typed(context):
    rank = context.ranks[0]
    with pytest.raises(errors.NotFoundError):
        rank.wait("unknown", 0)
    sequence = rank.allocate(TOKENS)
    for data in (b"short", cache_of(0)[:, :, :2]):
        with pytest.raises(errors.InvalidArgumentError):
            rank.put(sequence.id, data)
    with pytest.raises(errors.InvalidArgumentError, match="1 sequences, for 2 ranks"):
        context.remove([sequence])
    rank.remove(sequence.id)
