#!/usr/bin/env python3
"""Builds a wheel that carries the libraries it needs. Run it with the Python that the wheel is for.

Each library gets a name of its own, and so does every symbol that it exports. Another copy of UCX or OpenSSL in the
process, even a global one, can then neither stand in for ours nor be replaced by it.
Needs the `build` dependency group of pyproject.toml, and binutils. CMAKE_ARGS chooses UCX_ROOT or KVFERRY_CUDA.
"""

import argparse
import os
import re
import shutil
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent

# These must match the host's C library, or its drivers.
HOST_LIBRARIES = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z|cuda|nvidia-ml|gdrapi|ibverbs|rdmacm|mlx5|efa))\.so.*"
)

# UCX looks this one up by name in each module. Names of the C++ standard library are meant to be shared.
KEPT_SYMBOLS = re.compile(
    r"ucs_module_global_init|_init|_fini|_end|_edata|__bss_start|_Z(N|NK|T[ISV]N?|GVZN|ZN)?S[a-z].*"
)


def run(*command: object) -> str:
    # patchelf may be in this Python's environment without being on the path.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, env={**os.environ, "PATH": path}, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def private_name(name: str) -> str:
    """UCX gives its modules the suffix of its own file, so with this one it finds ours and never the host's."""
    return name.replace(".so", ".kvferry.so", 1)


def needed(binary: Path) -> list[str]:
    return [name for name in run("patchelf", "--print-needed", binary).split() if not HOST_LIBRARIES.fullmatch(name)]


def find_libraries(binaries: list[Path]) -> dict[str, Path]:
    """What the binaries need, directly or not, and UCX's modules, by soname."""
    libraries: dict[str, Path] = {}
    pending = list(binaries)
    while pending:
        binary = pending.pop()
        resolved = dict(re.findall(r"(\S+) => (/\S+)", run("ldd", binary)))
        found = {}
        for name in needed(binary):
            if name not in libraries and name not in resolved:
                sys.exit(f"{binary} needs {name}, which the loader cannot find")
            if name not in libraries:
                found[name] = Path(resolved[name])
        for name, path in list(found.items()):
            if name.startswith("libucs.so"):
                modules = (path.resolve().parent / "ucx").glob("libuc[mst]_*" + name.removeprefix("libucs"))
                found |= {module.name: module for module in modules}
        libraries |= found
        pending += found.values()
    return libraries


def exported(library: Path) -> set[str]:
    rows = (line.split() for line in run("nm", "--dynamic", "--defined-only", library).splitlines())
    names = {name.partition("@")[0] for _, kind, name in rows if kind != "A"}
    return {name for name in names if not KEPT_SYMBOLS.fullmatch(name)}


def bundle(package: Path, scratch: Path) -> None:
    binaries = [*package.glob("_core.*.so"), package / "bin" / "kvferry"]
    libraries = find_libraries(binaries)
    folder = package / "lib"
    (folder / "ucx").mkdir(parents=True)
    for name, source in libraries.items():
        copy = folder / ("ucx" if source.parent.name == "ucx" else "") / private_name(name)
        shutil.copyfile(source, copy)
        run("patchelf", "--set-soname", copy.name, copy)
        binaries.append(copy)
        print(f"Bundling {source}")

    renames = scratch / "renames"
    symbols = sorted(set().union(*map(exported, libraries.values())))
    renames.write_text("".join(f"{name} kvferry_{name}\n" for name in symbols))
    for binary in binaries:
        run("patchelf", "--rename-dynamic-symbols", renames, binary)
        for name in needed(binary):
            run("patchelf", "--replace-needed", name, private_name(name), binary)
        origin = "$ORIGIN/" + os.path.relpath(folder, binary.parent)
        run("patchelf", "--set-rpath", f"{origin}:{origin}/ucx", binary)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", nargs="?", type=Path, default=ROOT / "dist", help="where the wheel goes")
    folder = parser.parse_args().folder
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        pip = [sys.executable, "-m", "pip", "wheel", "--no-deps", "--no-build-isolation", "--no-index"]
        subprocess.run([*pip, "--wheel-dir", scratch, ROOT], check=True)
        (plain,) = scratch.glob("*.whl")
        run(sys.executable, "-m", "wheel", "unpack", "--dest", scratch / "unpacked", plain)
        (unpacked,) = (scratch / "unpacked").iterdir()
        bundle(unpacked / "kvferry", scratch)
        run(sys.executable, "-m", "wheel", "pack", "--dest-dir", folder, unpacked)
        print(folder / plain.name)


if __name__ == "__main__":
    main()
