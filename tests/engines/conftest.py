import os
import secrets
from pathlib import Path

import pytest

pytest.register_assert_rewrite("cluster", "sglang_cluster")

from cluster import PATIENCE, Cluster  # noqa: E402
from engines.servers import has_gpu  # noqa: E402


def pytest_addoption(parser):
    parser.addoption("--server-logs", default="build/test-engines", help="a folder for the servers' logs")


@pytest.fixture(scope="session")
def cluster(pytestconfig):
    os.environ["KVFERRY_SECRET"] = secrets.token_hex(32)
    folder = Path(pytestconfig.getoption("--server-logs")).resolve()
    for log in folder.glob("*.log"):
        log.unlink()
    cluster = Cluster(folder)
    yield cluster
    cluster.close()
    assert not [log.name for log in folder.glob("*.log") if os.environ["KVFERRY_SECRET"] in log.read_text()]


@pytest.fixture(scope="session")
def servers(cluster):
    """They start together. The lease outlasts every wait, so no block can come back by expiring."""
    lease = {"lease": 10 * PATIENCE, "max_lease": 10 * PATIENCE}
    return {
        "alone": cluster.serve("alone"),
        "context": cluster.serve("context", "kv_producer", **lease),
        "default": cluster.serve("generation", "kv_consumer"),
        # Two ranks need two GPUs.
        "tcp": cluster.serve("generation-tcp", "kv_consumer", path="ucx-tcp", tp=1 if has_gpu() else 2),
    }


@pytest.fixture(scope="session")
def alone(servers):
    servers["alone"].wait_until_ready()
    return servers["alone"]


@pytest.fixture(scope="session")
def pairs(cluster, servers):
    return {route: cluster.pair(servers["context"], servers[route]) for route in ("default", "tcp")}


@pytest.fixture(params=["default", "tcp"], ids=["default", "tcp" if has_gpu() else "tcp-tp2"])
def pair(request, pairs):
    return pairs[request.param]
