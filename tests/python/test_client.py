"""The server client, against two context ranks and four generation ranks."""

import hashlib
import os
import socket
import ssl
import subprocess
import sys
import time

import numpy
import pytest

import kvferry
from kvferry import errors
from kvferry.client import Client, ClientGroup
from servers import serving
from support import PATIENCE, prompt_of

TOKENS = 40
SECRET = "a secret of enough length"
TOKEN = hashlib.sha256(f"kvferry-http:{SECRET}".encode()).hexdigest()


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


def upload(group, prompt, cache, **options):
    request = group.allocate(prompt, **options)
    for rank, sequence, shard in zip(group.ranks, request, numpy.split(cache, 2, axis=2), strict=True):
        rank.put(sequence.id, numpy.ascontiguousarray(shard))
    return request


def download(group, request):
    shards = [rank.get(sequence.id) for rank, sequence in zip(group.ranks, request, strict=True)]
    return numpy.concatenate([numpy.frombuffer(shard, numpy.float32).reshape(2, 2, 1, -1, 8) for shard in shards], 2)


def test_an_answer_is_found_and_fetched_for_the_next_turn(context, generation):
    prompt, cache, salt = prompt_of(TOKENS), cache_of(7), "two turns"
    first = upload(context, prompt[:10], cache[:, :, :, :10], salt=salt)
    beam = context.truncate(context.append(context.fork(first), [*prompt[10:], 0]), TOKENS)
    for rank, sequence, shard in zip(context.ranks, beam, numpy.split(cache[:, :, :, 10:], 2, axis=2), strict=True):
        assert rank.put(sequence.id, numpy.ascontiguousarray(shard), start_token=10).state == "ready"
        assert rank.get(sequence.id, start_token=10) == shard.tobytes()
    context.remove(first)
    context.remove(beam)

    ranks = context.descriptors()
    assert generation.lookup(prompt, ranks=ranks, timeout=PATIENCE).ticket is None
    hit = generation.lookup(prompt, ranks=[str(rank) for rank in ranks], salt=salt, timeout=PATIENCE)
    assert hit.tokens == 32
    fetched = generation.wait(generation.fetch(hit.ticket, tokens=prompt, salt=salt, prefetch=True), PATIENCE)
    assert (download(generation, fetched) == cache[:, :, :, :32]).all()
    generation.remove(fetched)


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
        assert all(rank.fetch.vouched for rank in fetched)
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


def test_bytes_that_nobody_vouched_for_serve_one_request_only(context, generation):
    prompt = prompt_of(TOKENS)
    ticket = context.offer(upload(context, TOKENS, cache_of(3), salt="unvouched"), delete_when_done=True)
    fetched = generation.wait(generation.fetch(ticket, tokens=prompt, salt="unvouched"), PATIENCE)
    assert {(rank.state, rank.fetch.vouched) for rank in fetched} == {("ready", False)}
    generation.remove(fetched)
    later = generation.allocate(prompt, salt="unvouched")
    assert {rank.cached_tokens for rank in later} == {0}
    generation.remove(later)


def test_another_input_key_is_refused_without_token_ids(context, generation):
    offered = upload(context, TOKENS, cache_of(4), input_key="cat")
    fetched = generation.wait(generation.fetch(context.offer(offered), input_key="dog"), PATIENCE)
    assert {rank.state for rank in fetched} == {"failed"}
    assert any(isinstance(rank.fetch.error, errors.MismatchError) for rank in fetched)
    context.remove(offered)
    generation.remove(fetched)


def test_only_an_engine_can_have_written_a_sequence_and_it_keeps_it_alive():
    with serving("both", 1) as (url,):
        scheduler, engine = Client(url), Client(url)
        unwritten = scheduler.allocate(TOKENS).id
        with pytest.raises(errors.InvalidArgumentError, match="nothing has written"):
            scheduler.mark_ready(unwritten)
        scheduler.remove(unwritten)

        engine.attach()
        sequence = scheduler.allocate(TOKENS, ttl=0.01).id
        time.sleep(0.2)
        assert scheduler.mark_ready(sequence).state == "ready"
        engine.detach()
        deadline = time.monotonic() + PATIENCE
        while scheduler.status()["blocks"]["used"]:
            assert time.monotonic() < deadline
            time.sleep(0.05)


@pytest.fixture
def secret_file(tmp_path):
    path = tmp_path / "secret"
    path.write_text(SECRET)
    return path


def test_https_is_verified_by_the_secret_or_the_printed_certificate(secret_file):
    certificate = secret_file.with_name("kvferry.pem")
    command = [sys.executable, "-m", "kvferry", "certificate", f"--secret-file={secret_file}"]
    certificate.write_bytes(subprocess.check_output(command, timeout=PATIENCE))
    with serving("both", 1, f"--secret-file={secret_file}") as (address,):
        url = f"https://{address}"
        assert Client(url, secret=SECRET).status()["role"] == "both"
        assert Client(url, token=TOKEN, ca_file=certificate).status()["role"] == "both"
        for options in ({"token": TOKEN}, {"secret": "another secret, as long"}):
            with pytest.raises(errors.UnauthenticatedError, match="cannot verify"):
                Client(url, **options).status()

        strict = ssl.create_default_context(cafile=certificate)
        strict.verify_flags |= ssl.VERIFY_X509_STRICT
        with (
            socket.create_connection(("127.0.0.1", int(address.split(":")[1]))) as plain,
            strict.wrap_socket(plain, server_hostname="context-0.test") as verified,
        ):
            assert ("DNS", "context-0.test") in verified.getpeercert()["subjectAltName"]


def call_beyond_loopback(secret_file):
    """In a network namespace that leads nowhere."""
    with serving("both", 1, f"--secret-file={secret_file}", "--http=192.0.2.1:0") as (address,):
        assert Client(f"http://{address}", secret=SECRET).allocate(TOKENS).tokens == TOKENS
    with serving("both", 1, "--insecure", "--http=192.0.2.1:0") as (address,):
        with pytest.raises(errors.ProtocolError, match="HTTPS"):
            Client(f"http://{address}", secret=SECRET).allocate(TOKENS)
        assert Client(address, insecure=True).status()["sequences"] == 0


def test_beyond_loopback_nothing_is_sent_in_clear(secret_file):
    setup = "PATH=$PATH:/usr/sbin:/sbin; ip link set lo up; ip address add 192.0.2.1 dev lo"
    if subprocess.run(["unshare", "--net", "sh", "-ec", setup], check=False).returncode:
        pytest.skip("it needs the right to make a network namespace")
    call = "import sys, test_client; test_client.call_beyond_loopback(sys.argv[1])"
    command = ["unshare", "--net", "sh", "-ec", f'{setup}; exec "$@"', "-", sys.executable, "-c", call, secret_file]
    subprocess.run(
        command, check=True, timeout=3 * PATIENCE, env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    )
