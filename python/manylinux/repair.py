"""Turns a wheel that was built against conda environments into one that needs only glibc and libgcc from its host."""

import argparse
import re
import shutil
import sys
import tempfile
from functools import partial
from pathlib import Path

import bundling
from bundling import needed, run
from manylinux import PLATFORM, elf, licences

# libgcc_s holds the unwinder, of which a process must have only one.
HOST_LIBRARIES = re.compile(r"(ld-linux.*|lib(c|m|dl|rt|pthread|resolv|gcc_s))\.so.*")
NVIDIA_LIBRARIES = re.compile(r"lib(cuda|cudart|nvidia-ml)\.so.*")

# The newest GCC whose libgcc_s every host of the platform has.
HOST_GCC = 7

# What conda compiled into the libraries, and what takes its place. Debian, Ubuntu and SUSE have the folder of
# authorities, and Red Hat has the file. Everything else moves to a folder that only root can make. That includes
# openssl.cnf, because the host's own can name providers and settings that only the host's OpenSSL has.
HOST_PATHS = {
    "/ssl/certs": "/etc/ssl/certs",
    "/ssl/cert.pem": "/etc/pki/tls/cert.pem",
    "/etc/": "/etc/",
    "/var/": "/var/",
    "": "/usr/lib/kvferry",
}


def locate(prefixes: list[Path], name: str, binary: Path) -> Path | None:
    if HOST_LIBRARIES.fullmatch(name) or NVIDIA_LIBRARIES.fullmatch(name):
        return None
    for prefix in prefixes:
        for folder in ("lib", "lib/ucx"):
            if (path := prefix / folder / name).exists():
                return path
    sys.exit(f"{binary} needs {name}, which is in none of the conda environments")


def rdma_providers(toolchain: Path) -> dict[str, Path]:
    """UCX needs a newer libibverbs than most hosts have, and a libibverbs takes only providers of its own release."""
    files = sorted(path.resolve() for path in (toolchain / "lib" / "libibverbs").iterdir())
    return {run("patchelf", "--print-soname", path).strip() or path.name: path for path in files}


def needs_newer_libgcc(binary: Path) -> bool:
    imports = run("nm", "--dynamic", "--undefined-only", binary)
    newer = any(int(major) > HOST_GCC for major in re.findall(r"@GCC_(\d+)", imports))
    if newer and "_Unwind_" in imports:
        sys.exit(f"{binary.name} needs both the host's unwinder and a libgcc_s that is newer than GCC {HOST_GCC}'s")
    return newer


def bundle_libgcc(source: Path, users: list[Path], folder: Path) -> None:
    """For libraries that use only its arithmetic. Its symbols keep their names, and their versions set them apart."""
    copy = folder / bundling.private_name(source.name)
    run("strip", "--strip-unneeded", "-o", copy, source)
    for binary in [copy, *users]:
        elf.make_versions_private(binary, ("GCC_",))
    run("patchelf", "--set-soname", copy.name, copy)
    run("patchelf", "--remove-rpath", copy)
    for binary in users:
        run("patchelf", "--replace-needed", source.name, copy.name, binary)


def make_driver_optional(toolchain: Path, copies: dict[str, Path], folder: Path) -> Path:
    """Builds the library of driver.c, and has the copies need it in place of NVIDIA's."""
    users = {copy: [name for name in needed(copy) if NVIDIA_LIBRARIES.fullmatch(name)] for copy in copies.values()}
    names = set().union(*users.values())
    (runtime,) = (name for name in names if name.startswith("libcudart"))
    library = folder / bundling.private_name("libdriver.so")
    compiler = toolchain / "bin" / "x86_64-conda-linux-gnu-gcc"
    # UCX asks for the function in a version that has the runtime's soname, which --default-symver gives it.
    options = [
        "-O2",
        "-s",
        "-shared",
        "-fPIC",
        f'-DCUDA_RUNTIME="{runtime}"',
        f"-Wl,-soname={runtime},--default-symver",
    ]
    filters = [f"-Wl,--auxiliary={name}" for name in sorted(names - {runtime})]
    run(compiler, *options, *filters, "-o", library, Path(__file__).with_name("driver.c"), "-ldl")
    for copy, replaced in users.items():
        for name in replaced:
            run("patchelf", "--replace-needed", name, library.name, copy)
    return library


def repair(unpacked: Path, prefixes: list[Path], scratch: Path) -> None:
    package, toolchain = unpacked / "kvferry", prefixes[-1]
    own = bundling.own_binaries(package)
    providers = rdma_providers(toolchain)
    libraries = providers | bundling.find_libraries([*own, *providers.values()], partial(locate, prefixes))
    copies = bundling.copy_libraries(libraries, package)

    paths = {f"{prefix}{old}": new for prefix in prefixes for old, new in HOST_PATHS.items()}
    for binary in [*own, *copies.values()]:
        run("strip", "--strip-unneeded", binary)
        elf.make_versions_private(binary, ("GLIBCXX_", "CXXABI_"))
    for copy in copies.values():
        elf.replace_paths(copy, paths)

    libgcc = toolchain / "lib" / "libgcc_s.so.1"
    if users := [binary for binary in [*own, *copies.values()] if needs_newer_libgcc(binary)]:
        bundle_libgcc(libgcc, users, package / "lib")
    # A provider registers itself on being loaded, so libibverbs has none to search for.
    for name in providers:
        run("patchelf", "--add-needed", name, copies["libuct_ib.so.0"])
    copies["libdriver.so"] = make_driver_optional(toolchain, copies, package / "lib")
    bundling.link_privately(package, copies, bundling.exported(copies.values()), scratch)

    # UCX reads its tuning for each kind of CPU from ../etc/ucx, beside its own folder.
    shutil.copytree(toolchain / "etc" / "ucx", package / "etc" / "ucx")
    (metadata,) = unpacked.glob("*.dist-info")
    licences.copy_licences(prefixes, [*libraries.values(), libgcc], metadata / "licenses" / "bundled")
    tags = metadata / "WHEEL"
    tags.write_text(tags.read_text().replace("-linux_x86_64", f"-{PLATFORM}"))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    parser.add_argument("folder", type=Path, help="where the new wheel goes")
    parser.add_argument("prefixes", nargs="+", type=Path, help="the environments to search, the compiler's last")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name)
        unpacked = bundling.unpack(arguments.wheel, scratch / "unpacked")
        repair(unpacked, [prefix.resolve() for prefix in arguments.prefixes], scratch)
        bundling.pack(unpacked, arguments.folder)


if __name__ == "__main__":
    main()
