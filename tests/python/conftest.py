import logging

import pytest

import paged


def pytest_addoption(parser):
    parser.addoption("--wheel-folder", help="where python/build_wheel.py put a wheel; turns on the tests of installing")


@pytest.fixture
def sender():
    with paged.Node() as node:
        yield node


@pytest.fixture
def receiver():
    with paged.Node() as node:
        yield node


@pytest.fixture
def make_pair():
    """Makes pairs of stand-in vLLM engines."""
    from vllm_pair import Pair

    pairs = []

    def make(layers="FF", context=None, generation=None):
        pairs.append(Pair(layers, context or {}, generation or {}))
        return pairs[-1]

    yield make
    for pair in pairs:
        pair.close()


@pytest.fixture
def vllm_log(caplog, monkeypatch):
    """Each line that vLLM logs, once, whether or not its logger hands lines up to the root."""
    logger = logging.getLogger("vllm")
    monkeypatch.setattr(logger, "propagate", False)
    caplog.set_level(logging.INFO, "vllm")
    logger.addHandler(caplog.handler)
    yield caplog
    logger.removeHandler(caplog.handler)
