"""Polling, waiting and awaiting, and what each does to the others."""

import asyncio
import select
import time
from concurrent.futures import ThreadPoolExecutor

import numpy
import pytest

import kvferry
from kvferry import errors
from paged import BLOCKS, Node, blocks, early_ticket
from support import PATIENCE


def run(coroutine):
    return asyncio.run(asyncio.wait_for(coroutine, PATIENCE))


async def outcome_of(transfer):
    return await transfer


def readable(node, timeout=PATIENCE):
    return bool(select.select([node], [], [], timeout)[0])


def comes_to_rest(node):
    deadline = time.monotonic() + PATIENCE
    while node.status().transfers and time.monotonic() < deadline:
        time.sleep(0.001)
    return not node.status().transfers


def test_an_outcome_tells_what_moved(sender):
    with Node(path="ucx-tcp") as receiver:
        before = receiver.pages.copy()
        offer = sender.offer("one", blocks(3, 1), payload=b"\0\xff")
        outcome = receiver.fetch(str(offer.ticket), blocks(8, 5), skip_tokens=16).wait()
        assert receiver.probe(sender.listen_address).link == "tcp"
        assert receiver.status().fetches.bytes == outcome.bytes
    before[:, :, 5] = sender.pages[:, :, 1]
    assert numpy.array_equal(receiver.pages, before)
    assert (outcome.ok, outcome.error, outcome.kind, outcome.payload) == (True, None, "fetch", b"\0\xff")
    assert (outcome.route.path, outcome.route.link) == ("ucx-tcp", "tcp")
    assert outcome.bytes == outcome.skipped_bytes == before[:, :, 5].nbytes
    assert offer.wait().ok


def test_compression_and_a_socket_folder_are_options(tmp_path):
    with Node(compression="on", socket_dir=tmp_path) as sender, Node(compression="off", path="tcp") as receiver:
        outcome = receiver.fetch(sender.offer("one", blocks(3)).ticket, blocks(5)).wait().check()
        assert outcome.wire_bytes == receiver.status().fetches.wire_bytes == outcome.bytes > 0
    with pytest.raises(errors.InvalidArgumentError, match="auto, on or off"):
        Node(compression="zip")


def test_a_failure_is_a_typed_value(sender, receiver):
    outcome = receiver.fetch(early_ticket(sender, "never"), blocks(0), timeout="20ms").wait()
    assert isinstance(outcome.error, errors.TimedOutError)
    assert (outcome.error.code, outcome.error.remedy) == ("timeout", "retry")
    with pytest.raises(TimeoutError):
        outcome.check()
    assert receiver.status().fetches.failed == {"timeout": 1}


def test_misuse_raises_and_starts_nothing(sender):
    sender.offer("taken", blocks(0))
    with pytest.raises(errors.DuplicateIdError):
        sender.offer("taken", blocks(1))
    for wrong in ({"lease": -1}, {"lease": float("nan")}, {"payload": "text"}, {"after": "stream"}):
        with pytest.raises(errors.InvalidArgumentError):
            sender.offer("wrong", blocks(1), **wrong)
    with pytest.raises(errors.InvalidArgumentError):
        sender.offer("wrong", blocks(BLOCKS))
    with pytest.raises(errors.InvalidArgumentError):
        sender.fetch("not a ticket", blocks(1))
    with pytest.raises(errors.InvalidArgumentError) as caught:
        Node(secrets="hunter2")
    assert "hunter2" not in str(caught.value)
    sender.offer("wrong", blocks(1))
    sender.close()
    assert sorted(outcome.id for outcome in sender.poll()) == ["taken", "wrong"]


def test_layers_stream(sender, receiver):
    offer = sender.offer("layers", blocks(0), streaming=True)
    fetch = receiver.fetch(offer.ticket, blocks(1))
    offer.mark_ready(layers=0)
    assert fetch.wait_for_layer(0)
    assert not fetch.wait_for_layer(1, 0.01)
    assert fetch.wait(0) is None
    with pytest.raises(errors.InvalidArgumentError):
        offer.mark_ready(layers=range(0, 2, 2))
    offer.mark_ready(layers=range(1, 2), payload=b"last")
    assert fetch.wait().check().payload == b"last"
    assert numpy.array_equal(receiver.pages[:, :, 1], sender.pages[:, :, 0])


def test_poll_gives_each_outcome_that_nothing_waited_for_once(sender, receiver):
    assert (receiver.poll(), readable(receiver, 0)) == ([], False)
    receiver.fetch(sender.offer("waited", blocks(0)).ticket, blocks(0)).wait()
    polled = receiver.fetch(sender.offer("polled", blocks(1)).ticket, blocks(1))
    assert readable(receiver)
    assert [outcome.id for outcome in receiver.poll(PATIENCE)] == ["polled"]
    assert (receiver.poll(), readable(receiver, 0)) == ([], False)
    assert polled.wait(0).ok


def test_many_transfers_are_awaited_at_once(sender, receiver):
    async def main():
        fetches = [receiver.fetch(early_ticket(sender, f"t{n}"), blocks(n)) for n in range(BLOCKS)]
        waiting = asyncio.gather(*fetches)
        await asyncio.sleep(0)
        offers = await asyncio.gather(*(sender.offer(f"t{n}", blocks(n)) for n in range(BLOCKS)))
        return [*offers, *await waiting]

    assert [(outcome.id, outcome.ok) for outcome in run(main())] == [(f"t{n}", True) for n in range(BLOCKS)] * 2
    assert numpy.array_equal(receiver.pages, sender.pages)
    assert sender.poll() == receiver.poll() == []


def test_an_await_leaves_other_outcomes_to_poll(sender):
    async def main():
        awaited = sender.offer("awaited", blocks(0))
        task = asyncio.create_task(outcome_of(awaited))
        await asyncio.sleep(0)
        sender.offer("polled", blocks(1)).cancel()
        awaited.cancel()
        return await task

    assert run(main()).id == "awaited"
    assert readable(sender)
    assert [outcome.id for outcome in sender.poll(PATIENCE)] == ["polled"]
    assert not readable(sender, 0)


def test_poll_leaves_an_awaited_outcome_to_its_task(sender):
    async def main():
        awaited = sender.offer("awaited", blocks(0))
        task = asyncio.create_task(outcome_of(awaited))
        await asyncio.sleep(0)
        awaited.cancel()
        # The loop does not run here, so poll() has its chance first.
        assert comes_to_rest(sender)
        assert sender.poll() == []
        return await task

    assert run(main()).id == "awaited"


def test_a_wait_wakes_an_await_of_the_same_transfer(sender):
    async def main():
        offer = sender.offer("shared", blocks(0))
        task = asyncio.create_task(outcome_of(offer))
        await asyncio.sleep(0)
        offer.cancel()
        return offer.wait(), await task

    assert [outcome.id for outcome in run(main())] == ["shared"] * 2
    assert sender.poll() == []


@pytest.mark.parametrize("ended_first", [False, True])
def test_a_cancelled_await_gives_the_outcome_back_to_poll(sender, ended_first):
    offer = sender.offer("dropped", blocks(0))

    async def main():
        task = asyncio.create_task(outcome_of(offer))
        await asyncio.sleep(0)
        if ended_first:
            offer.cancel()
            assert comes_to_rest(sender)
            assert sender.poll() == []
        task.cancel()
        await asyncio.wait([task])

    run(main())
    offer.cancel()
    assert [outcome.id for outcome in sender.poll(PATIENCE)] == ["dropped"]


def test_waits_release_the_gil_and_end_with_close(sender):
    offer = sender.offer("open", blocks(0))
    with ThreadPoolExecutor() as threads:
        waits = [threads.submit(offer.wait), threads.submit(run, outcome_of(offer))]
        polls = threads.submit(sender.poll, None)
        assert not sender.drain(0.1)
        sender.close()
        assert all(isinstance(wait.result(PATIENCE).error, errors.ClosedError) for wait in waits)
        assert len(polls.result(PATIENCE)) <= 1


def test_use_after_close_raises_but_outcomes_remain(sender):
    offer = sender.offer("left", blocks(0), streaming=True)
    sender.close()
    sender.close()
    for use in (
        lambda: sender.offer("late", blocks(1)),
        lambda: sender.fetch(offer.ticket, blocks(1)),
        lambda: sender.renew(offer.ticket),
        lambda: sender.layout,
        sender.status,
    ):
        with pytest.raises(errors.ClosedError):
            use()
    offer.mark_ready()
    offer.cancel()
    assert [outcome.error.code for outcome in sender.poll()] == ["closed"]
    assert run(outcome_of(offer)).error.code == "closed"


def test_an_outcome_that_was_waited_for_after_close_is_not_polled_too(sender):
    waited = sender.offer("waited", blocks(0))
    sender.offer("polled", blocks(1), tag="mine")
    sender.close()
    assert waited.wait().error.code == "closed"
    assert readable(sender)
    assert [(outcome.id, outcome.tag) for outcome in sender.poll()] == [("polled", "mine")]


def test_a_held_offer_grows_and_serves_until_it_is_released(sender, receiver):
    whole = blocks(3)
    offer = sender.offer("held", kvferry.Blocks(whole.tokens, [[]]), streaming=True, hold=True)
    offer.mark_ready(blocks=[whole.tables[0].ids])
    for target in (3, 4):
        assert receiver.fetch(offer.ticket, blocks(target), tag=f"into {target}").wait().check().tag == f"into {target}"
    assert offer.wait(0) is None
    offer.release()
    assert offer.wait().check().bytes == receiver.status().fetches.bytes > 0
