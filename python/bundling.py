"""Puts the libraries that an unpacked wheel needs inside it.

Each library gets a name of its own, and so does every symbol that it exports. Another copy of UCX or OpenSSL in the
process, even a global one, can then neither stand in for ours nor be replaced by it.
"""

import os
import re
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterable
from pathlib import Path

# UCX looks the first one up by name in each module. The linker defines the others in every file.
KEPT_SYMBOLS = {"ucs_module_global_init", "_init", "_fini", "_end", "_edata", "__bss_start"}

# Takes a soname and the binary that needs it. Gives the file to bundle, or None if the host supplies that library.
Locate = Callable[[str, Path], Path | None]


def run(*command: object) -> str:
    # patchelf may be in this Python's environment without being on the path.
    path = os.pathsep.join([sysconfig.get_path("scripts"), os.environ.get("PATH", os.defpath)])
    arguments = [str(argument) for argument in command]
    return subprocess.run(
        arguments, env={**os.environ, "PATH": path}, check=True, stdout=subprocess.PIPE, text=True
    ).stdout


def unpack(wheel: Path, folder: Path) -> Path:
    run(sys.executable, "-m", "wheel", "unpack", "--dest", folder, wheel)
    (unpacked,) = folder.iterdir()
    return unpacked


def pack(unpacked: Path, folder: Path) -> None:
    run(sys.executable, "-m", "wheel", "pack", "--dest-dir", folder, unpacked)


def own_binaries(package: Path) -> list[Path]:
    return [*package.glob("_core.*.so"), package / "bin" / "kvferry"]


def private_name(name: str) -> str:
    """UCX gives its modules the suffix of its own file, so with this one it finds ours and never the host's."""
    return name.replace(".so", ".kvferry.so", 1)


def needed(binary: Path) -> list[str]:
    return run("patchelf", "--print-needed", binary).split()


def find_libraries(binaries: Iterable[Path], locate: Locate) -> dict[str, Path]:
    """What the binaries need, directly or not, and UCX's modules, by soname."""
    libraries: dict[str, Path] = {}
    pending = list(binaries)
    while pending:
        binary = pending.pop()
        found = {name: path for name in needed(binary) if name not in libraries and (path := locate(name, binary))}
        for name, path in list(found.items()):
            if name.startswith("libucs.so"):
                modules = (path.resolve().parent / "ucx").glob("libuc[mst]_*" + name.removeprefix("libucs"))
                found |= {module.name: module for module in modules}
        libraries |= found
        pending += found.values()
    return libraries


def copy_libraries(libraries: dict[str, Path], package: Path) -> dict[str, Path]:
    """Gives the copies, by their old sonames."""
    (package / "lib" / "ucx").mkdir(parents=True)
    copies = {}
    for name, source in libraries.items():
        copies[name] = package / "lib" / ("ucx" if source.parent.name == "ucx" else "") / private_name(name)
        shutil.copyfile(source, copies[name])
        print(f"Bundling {source}")
    return copies


def exported(libraries: Iterable[Path]) -> set[str]:
    rows = (line.split() for path in libraries for line in run("nm", "--dynamic", "--defined-only", path).splitlines())
    return {name.partition("@")[0] for _, kind, name in rows if kind != "A"}


def is_standard_cxx(symbol: str) -> bool:
    return re.match(r"_Z(N|NK|T[ISV]N?|GVZN|ZN)?S[a-z]", symbol) is not None


def link_privately(package: Path, copies: dict[str, Path], symbols: set[str], scratch: Path) -> None:
    """Points every binary at the copies, and renames the symbols wherever they are defined or used."""
    renames = scratch / "renames"
    renames.write_text("".join(f"{name} kvferry_{name}\n" for name in sorted(symbols - KEPT_SYMBOLS)))
    for copy in copies.values():
        run("patchelf", "--set-soname", copy.name, copy)
    for binary in [*own_binaries(package), *copies.values()]:
        run("patchelf", "--rename-dynamic-symbols", renames, binary)
        for name in needed(binary):
            if name in copies:
                run("patchelf", "--replace-needed", name, copies[name].name, binary)
        origin = "$ORIGIN/" + os.path.relpath(package / "lib", binary.parent)
        run("patchelf", "--set-rpath", f"{origin}:{origin}/ucx", binary)
