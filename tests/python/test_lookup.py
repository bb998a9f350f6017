"""Look-ups between two cache managers."""

import pytest

import kvferry
from kvferry import errors
from support import PATIENCE, prompt_of


def test_a_peers_prefix_becomes_a_local_one():
    spec = kvferry.CacheSpec.from_model("layers=2,kv_heads=2,head_size=8")
    theirs, ours = kvferry.KvCacheManager(spec, tokens=256), kvferry.KvCacheManager(spec, tokens=256, block_size=8)
    prompt = prompt_of(60)
    with theirs.allocate(prompt[:40], salt="a") as sequence:
        sequence.mark_computed()

    with kvferry.Transceiver(theirs.layout) as peer, kvferry.Transceiver(ours.layout) as node:
        peer.serve_prefixes(theirs.prefixes())
        assert node.lookup(prompt, [peer.descriptor], salt="b", timeout=PATIENCE).tokens == 0
        hit = node.lookup(prompt, [peer.descriptor], salt="a", timeout=PATIENCE)
        assert (hit.tokens, hit.expected) == (32, None)
        with ours.allocate(prompt[: hit.tokens], salt="a", for_fetch=True) as sequence:
            assert node.fetch(hit.ticket, sequence.blocks(), prefetch=True).wait().bytes == hit.bytes
        assert ours.cached_tokens(prompt, salt="a") == 32
        assert node.lookup(prompt, [peer.descriptor], salt="a", timeout=PATIENCE).expected > 0

        peer.serve_prefixes(None)
        assert "no such prefix" in node.lookup(prompt, [peer.descriptor], salt="a", timeout=PATIENCE).reason
        assert (peer.status().lookups_served.hits, node.status().lookups_asked.misses) == (2, 2)
        for wrong in (str(peer.descriptor), peer.descriptor, [7], []):
            with pytest.raises(errors.InvalidArgumentError):
                node.lookup(prompt, wrong)
