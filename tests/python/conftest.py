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
