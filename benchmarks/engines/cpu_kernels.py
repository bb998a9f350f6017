"""Lets vLLM's wheel from PyPI, which has only CUDA kernels, serve a dense model on an x86 CPU.

It compiles a few of vLLM's own CPU sources from the source distribution of the installed release. The wheel stays as it
is: a plug-in in the build's folder, which only our servers have on their path, loads the result.
"""

import os
import platform
import re
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from importlib import metadata
from pathlib import Path

HEAD_SIZE = 64

_SOURCES = (
    *("cpu_attn", "utils", "cpu_isa", "block_table", "input_batch"),
    *("sampling_kernels", "activation", "layernorm", "pos_encoding"),
)
_LIBRARY = "libvllm-cpu.so"
_FLAGS = (
    *("-std=c++20", "-O1", "-w", "-shared", "-fPIC", "-fopenmp", "-mavx2", "-mf16c", "-DTORCH_EXTENSION_NAME=_C"),
    *("-DVLLM_CPU_EXTENSION", "-DVLLM_NUMA_DISABLED", "-DVLLM_STANDALONE_CPU_MRV2"),
)


def platform_class() -> str:
    """The plug-in's entry point."""
    return "engines.cpu_platform.Platform"


def environment() -> dict[str, str]:
    """The variables that make vLLM use the kernels, which are built on the first call in a Python environment."""
    versions = "-".join(f"{name}-{metadata.version(name)}" for name in ("vllm", "torch"))
    folder = Path(sys.prefix, "cpu-kernels", versions)
    if not (folder / _LIBRARY).exists():
        _build(folder)
    path = [folder, Path(__file__).resolve().parents[1], os.environ.get("PYTHONPATH")]
    return {
        "PYTHONPATH": os.pathsep.join(str(entry) for entry in path if entry),
        "KVFERRY_VLLM_CPU_KERNELS": str(folder / _LIBRARY),
    }


def _build(folder: Path) -> None:
    if platform.machine() != "x86_64":
        sys.exit("Without a GPU, vLLM's CPU kernels are built only for x86-64.")
    print(f"Building vLLM's CPU kernels in {folder}. It takes a few minutes, once.", file=sys.stderr)
    plugin = folder / "kvferry_cpu_platform-0.dist-info"
    plugin.mkdir(parents=True, exist_ok=True)
    (plugin / "METADATA").write_text("Metadata-Version: 2.1\nName: kvferry-cpu-platform\nVersion: 0\n")
    (plugin / "entry_points.txt").write_text(f"[vllm.platform_plugins]\nbuilt_cpu = {__name__}:platform_class\n")
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        sources = _download_sources(Path(scratch))
        _compile(sources, Path(scratch, _LIBRARY))
        Path(scratch, _LIBRARY).rename(folder / _LIBRARY)


def _download_sources(scratch: Path) -> Path:
    version = metadata.version("vllm")
    # pip runs vLLM's setup.py to check the version. With these it needs no CUDA, and gives the plain number.
    variables = {**os.environ, "VLLM_TARGET_DEVICE": "empty", "VLLM_VERSION_OVERRIDE": version}
    options = ["--quiet", "--no-deps", "--no-binary=vllm", "--no-build-isolation", f"--dest={scratch}"]
    subprocess.run([sys.executable, "-m", "pip", "download", *options, f"vllm=={version}"], env=variables, check=True)
    with tarfile.open(scratch / f"vllm-{version}.tar.gz") as archive:
        for member in archive:
            name = Path(member.name)
            if name.parts[1:2] == ("csrc",) and ".." not in name.parts and (file := archive.extractfile(member)):
                target = scratch.joinpath(*name.parts[1:])
                target.parent.mkdir(parents=True, exist_ok=True)
                target.write_bytes(file.read())
    return scratch / "csrc"


def _compile(sources: Path, library: Path) -> None:
    cpu = sources / "cpu"
    generate = f"import generate_cpu_attn_dispatch as g; g.HEAD_DIMS_32, g.HEAD_DIMS_16 = [{HEAD_SIZE}], []; g.main()"
    subprocess.run([sys.executable, "-c", generate], cwd=cpu, check=True)

    # The kernels are one unit, since most of the time goes on PyTorch's headers.
    kernels = "\n".join((cpu / f"{name}.cpp").read_text() for name in _SOURCES)
    (cpu / "bindings.cpp").write_text(_bindings_for(kernels, (cpu / "torch_bindings.cpp").read_text()))
    (cpu / "kernels.cpp").write_text(kernels)
    torch = Path(str(metadata.distribution("torch").locate_file("torch")))
    includes = [sources, torch / "include", torch / "include/torch/csrc/api/include", sysconfig.get_path("include")]
    libraries = [f"-L{torch / 'lib'}", f"-Wl,-rpath,{torch / 'lib'}", "-ltorch_cpu", "-lc10"]
    command = [os.environ.get("CXX", "c++"), *_FLAGS, *(f"-I{folder}" for folder in includes)]
    subprocess.run([*command, "kernels.cpp", "bindings.cpp", *libraries, "-o", library], cwd=cpu, check=True)


def _bindings_for(kernels: str, bindings: str) -> str:
    """Without the registrations of functions that are not built. vLLM then does without them, or names them."""

    def if_built(statement: re.Match[str]) -> str:
        function = re.search(r"&(?:\w+::)*(\w+)\);$", statement[0])
        return "" if function and not re.search(rf"\b{function[1]}\(", kernels) else statement[0]

    return re.sub(r"^ *ops\.(def|impl)\(.*?\);$", if_built, bindings, flags=re.MULTILINE | re.DOTALL)
