"""Copies into a wheel the licences of the conda packages whose code it holds."""

import importlib.metadata
import json
import shutil
import sys
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

# These are compiled or linked into kvferry's own binaries.
BUILT_IN = {
    "cli11",
    "cuda-cudart-static_linux-64",
    "libboost-headers",
    "msgpack-cxx",
    "nccl",
    "nlohmann_json",
    "rapidjson",
}


@dataclass
class Package:
    name: str
    version: str
    licence: str
    files: set[Path]
    licence_files: dict[Path, Path]  # By the name that each gets in the wheel.


def read_package(prefix: Path, record_file: Path) -> Package:
    record = json.loads(record_file.read_text())
    cached = Path(record["link"]["source"]) / "info" / "licenses"
    licence_files = {path.relative_to(cached): path for path in cached.rglob("*") if path.is_file()}
    licence_files |= {Path(Path(name).name): prefix / name for name in record["files"] if "share/licenses/" in name}
    files = {prefix / name for name in record["files"]}
    return Package(record["name"], record["version"], record.get("license", ""), files, licence_files)


def nanobind() -> Package:
    found = importlib.metadata.distribution("nanobind")
    files = {Path(path.name): Path(str(path.locate())) for path in found.files or [] if "licenses" in path.parts}
    # It has a hash map built in, whose licence comes only at the top of its headers.
    files[Path("robin_map.h")] = Path(str(found.locate_file("nanobind/ext/robin_map/include/tsl/robin_map.h")))
    return Package("nanobind", found.version, "BSD-3-Clause AND MIT", set(), files)


def copy_licences(prefixes: list[Path], libraries: Iterable[Path], folder: Path) -> None:
    packages = [read_package(prefix, file) for prefix in prefixes for file in prefix.glob("conda-meta/*.json")]
    sources = {library.resolve() for library in libraries}
    used = {each.name: each for each in packages if each.name in BUILT_IN or each.files & sources}
    if unknown := [*(BUILT_IN - used.keys()), *sources.difference(*(each.files for each in used.values()))]:
        sys.exit(f"No package, and so no licence, is known for {unknown}")
    # GCC's libraries come with only their exception to the GPL. This package has the text of the GPL itself.
    gpl = next(each for each in packages if each.name == "binutils_linux-64").licence_files[Path("COPYING3")]

    rows = ["This wheel holds code from these packages. nanobind is PyPI's, and the others are conda-forge's builds.\n"]
    for package in sorted([*used.values(), nanobind()], key=lambda each: each.name):
        if not package.licence_files:
            sys.exit(f"The package cache has lost the licence of {package.name}. Remove build/wheel and try again.")
        files = package.licence_files | ({Path("COPYING3"): gpl} if package.licence.startswith("GPL-3.0") else {})
        for name, source in files.items():
            (folder / package.name / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(source, folder / package.name / name)
        rows.append(f"{package.name} {package.version}: {package.licence}")
    (folder / "README").write_text("\n".join(rows) + "\n")
