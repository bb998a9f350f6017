"""The connector's gates, with real CUDA events."""

import gc

import pytest

import kvferry

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU")

CYCLES = 2_000_000_000  # About a second.


def node(pool):
    spec = kvferry.CacheSpec(1, [kvferry.GroupSpec("all", [0], [kvferry.PartSpec("kv", 1, 256, "bytes")])])
    return kvferry.Transceiver(kvferry.Layout(spec, [pool]))


def test_an_offer_waits_for_its_event_and_for_nothing_queued_after_it():
    source, target = (torch.zeros(1, 1, 16, 256, dtype=torch.uint8, device="cuda") for _ in range(2))
    idle, blocks = torch.cuda.current_stream().record_event(), kvferry.Blocks(16, [[0]])
    with node(source) as sender, node(target) as receiver:
        # The first transfer allocates, which waits for the whole GPU.
        receiver.fetch(sender.offer("warm", blocks).ticket, blocks).wait().check()
        source.fill_(1)
        torch.cuda._sleep(CYCLES)
        source.fill_(7)
        written = torch.cuda.current_stream().record_event()
        torch.cuda._sleep(5 * CYCLES)
        unrelated = torch.cuda.current_stream().record_event()
        ticket = sender.offer("gated", blocks, after=written).ticket
        del written
        gc.collect()
        receiver.fetch(ticket, blocks, after=idle).wait().check()
        assert not unrelated.query()
        assert (target == 7).all()
        with pytest.raises(kvferry.errors.InvalidArgumentError, match="has not been recorded"):
            sender.offer("unrecorded", blocks, after=torch.cuda.Event())
