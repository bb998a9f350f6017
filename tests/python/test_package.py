"""Installing the package. Most of these need --wheel-folder, which run.sh gives."""

import importlib.util
import json
import os
import re
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest

import kvferry
import kvferry.client
from support import ROOT, run_python

# With nothing but the package. It prints the files that the process has mapped.
TRANSFER = """
import kvferry

spec = kvferry.CacheSpec.attention(1, 1, 64, "int8")
buffers = [[bytearray(bytes([fill + part]) * 1024) for part in range(2)] for fill in (1, 7)]
layouts = [kvferry.Layout(spec, [memoryview(part).cast("B", (1, 1, 16, 64)) for part in own]) for own in buffers]
with kvferry.Transceiver(layouts[0], path="ucx-tcp") as sender, kvferry.Transceiver(layouts[1]) as receiver:
    blocks = kvferry.Blocks(16, [[0]])
    assert receiver.fetch(sender.offer("installed", blocks).ticket, blocks).wait().check().route.link == "tcp"
    print(open("/proc/self/maps").read())
assert buffers[1] == [b"\\x01" * 1024, b"\\x02" * 1024]
"""

OUTSIDE = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "LD_LIBRARY_PATH")}


@pytest.fixture(scope="module")
def wheel(pytestconfig):
    if not (folder := pytestconfig.getoption("--wheel-folder")):
        pytest.skip("there is no --wheel-folder")
    (path,) = Path(folder).resolve().glob("kvferry-*.whl")
    return path


def install(folder, *arguments, **variables):
    """Into a new environment, where it then runs a transfer and the command. Gives the files that were mapped."""
    venv.create(folder / "env", symlinks=True)
    python = folder / "env" / "bin" / "python"
    pip = [sys.executable, "-m", "pip", "--python", python, "install", "--no-cache-dir", *arguments]
    subprocess.run(pip, cwd=folder, env={**OUTSIDE, **variables}, check=True, timeout=3600)
    command = subprocess.run([python.with_name("kvferry"), "--version"], env=OUTSIDE, capture_output=True, check=True)
    assert kvferry.__version__ in command.stdout.decode()
    return set(re.findall(r"/\S+", run_python(TRANSFER, python, cwd=folder, env=OUTSIDE).stdout))


def test_the_wheel_installs_and_uses_only_its_own_libraries(wheel, tmp_path):
    mapped = install(tmp_path, "--no-index", wheel)
    ours = [path for path in mapped if re.search(r"/lib(uc[mpst]|spdlog|fmt|hwloc)[._]", path)]
    assert any("/libuct_" in path for path in ours), "UCX loaded none of its modules"
    assert all(path.startswith(str(tmp_path)) for path in ours), ours


def test_the_wheel_exports_nothing_that_another_library_could(wheel, tmp_path):
    zipfile.ZipFile(wheel).extractall(tmp_path)

    def exports(pattern):
        lines = subprocess.check_output(["nm", "-Dj", "--defined-only", *tmp_path.glob(pattern)], text=True)
        return set(lines.splitlines())

    assert exports("kvferry/_core.*.so") == {"PyInit__core"}
    clashing = re.compile(r"uc[mpst]_(?!module_global_init)|SSL_|EVP_|_ZNK?(3fmt|6spdlog|4YAML)")
    symbols = exports("kvferry/lib/**/*.so*")
    assert "kvferry_ucp_init_version" in symbols
    assert [symbol for symbol in symbols if clashing.match(symbol)] == []


@pytest.mark.parametrize("nixl_first", [True, False])
def test_the_wheel_works_beside_torch_and_nixl(wheel, tmp_path, nixl_first):
    if importlib.util.find_spec("nixl") is None:
        pytest.skip("nixl is not installed")
    zipfile.ZipFile(wheel).extractall(tmp_path)
    nixl = """
import contextlib, ctypes, torch
from nixl._api import nixl_agent, nixl_agent_config

# Even on its own, NIXL 1.5 crashes at exit if its copy of libibverbs is what loads the host's.
with contextlib.suppress(OSError):
    ctypes.CDLL("libibverbs.so.1")

source, target = (nixl_agent(name, nixl_agent_config(backends=["UCX"])) for name in ("source", "target"))
sent, received = torch.arange(1000), torch.zeros(1000, dtype=torch.long)
source.register_memory([sent])
target.register_memory([received])
target.add_remote_agent(source.get_agent_metadata())
read = target.initialize_xfer("READ", target.get_xfer_descs([received]), source.get_xfer_descs([sent]), "source")
state = target.transfer(read)
while state == "PROC":
    state = target.check_xfer_state(read)
assert state == "DONE" and torch.equal(sent, received)
"""
    # The worst case is another UCX whose symbols are global.
    other_ucx = """
import re
ctypes.CDLL(re.search(r"/\\S+nixl\\S+/libucp\\S+", open("/proc/self/maps").read())[0], ctypes.RTLD_GLOBAL)
"""
    source = nixl + other_ucx + TRANSFER if nixl_first else TRANSFER + nixl + TRANSFER
    variables = {**OUTSIDE, "PYTHONPATH": str(tmp_path), "UCX_NET_DEVICES": "lo"}
    copies = set(re.findall(r"/\S+/libucp[.-]\S+", run_python(source, cwd=tmp_path, env=variables).stdout))
    assert sorted(path.startswith(str(tmp_path)) for path in copies) == [False, True]


def test_a_git_url_installs(wheel, tmp_path):
    if not (ROOT / ".git").exists():
        pytest.skip("this is not a git checkout")
    # With pip's clone under the base folder, ccache takes the library's objects from the build of the wheel.
    mapped = install(tmp_path, f"git+{ROOT.as_uri()}", TMPDIR=str(tmp_path), CCACHE_BASEDIR=str(tmp_path))
    assert any(path.startswith(str(tmp_path)) and "/_core." in path for path in mapped)


def test_a_missing_library_names_its_package(tmp_path):
    command = ["cmake", "-S", ROOT, "-B", tmp_path, "-DKVFERRY_CUDA=OFF", "-DCMAKE_DISABLE_FIND_PACKAGE_UCX=ON"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    assert result.returncode != 0
    assert "libucx-dev" in result.stderr


def test_the_stubs_match_the_module(tmp_path):
    pytest.importorskip("nanobind")
    stub = tmp_path / "_core.pyi"
    subprocess.run([sys.executable, "-m", "nanobind.stubgen", "-q", "-m", "kvferry._core", "-o", stub], check=True)
    committed = ROOT / "python" / "kvferry" / "_core.pyi"
    assert stub.read_text() == committed.read_text(), "build the CMake target kvferry_python_stubs"
    assert Path(kvferry.__file__).with_name("py.typed").exists()


def test_every_type_that_a_call_can_give_has_a_public_name():
    bound = {name for name, value in vars(kvferry._core).items() if isinstance(value, type)}
    plumbing = {"Connection", "Handle", "Node", "Notifier", "Watch"}
    assert bound - {*kvferry.__all__, *kvferry.client.__all__} == plumbing


def test_the_version_is_the_librarys():
    assert f'version = "{kvferry.__version__}"' in (ROOT / "pyproject.toml").read_text()


def test_the_rate_tool_runs():
    tool = [sys.executable, ROOT / "benchmarks" / "python_rate.py", "--tokens=64", "--repeat=1", "--turns=1"]
    assert json.loads(subprocess.check_output(tool))["ratio"] > 0
