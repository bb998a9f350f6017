#!/usr/bin/env python3
"""Builds a wheel that carries this system's libraries, for this Python and for hosts like this one.

`./run wheel` builds one for any Linux instead.
Needs the `build` dependency group of pyproject.toml, and binutils. CMAKE_ARGS chooses UCX_ROOT or KVFERRY_CUDA.
"""

import argparse
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import bundling

ROOT = Path(__file__).resolve().parent.parent

# These must match the host's C library, or its drivers.
HOST_LIBRARIES = re.compile(
    r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s|stdc\+\+|z|cuda|nvidia-ml|gdrapi|ibverbs|rdmacm|mlx5|efa))\.so.*"
)


def locate(name: str, binary: Path) -> Path | None:
    if HOST_LIBRARIES.fullmatch(name):
        return None
    resolved = dict(re.findall(r"(\S+) => (/\S+)", bundling.run("ldd", binary)))
    if name not in resolved:
        sys.exit(f"{binary} needs {name}, which the loader cannot find")
    return Path(resolved[name])


def bundle(package: Path, scratch: Path) -> None:
    copies = bundling.copy_libraries(bundling.find_libraries(bundling.own_binaries(package), locate), package)
    # The C++ standard library is the host's, and its names are meant to be shared.
    symbols = {name for name in bundling.exported(copies.values()) if not bundling.is_standard_cxx(name)}
    bundling.link_privately(package, copies, symbols, scratch)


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
        unpacked = bundling.unpack(plain, scratch / "unpacked")
        bundle(unpacked / "kvferry", scratch)
        bundling.pack(unpacked, folder)
        print(folder / plain.name)


if __name__ == "__main__":
    main()
