"""Audits a wheel, installs it in a new environment outside the checkout, and runs transfers there."""

import argparse
import json
import os
import re
import shutil
import subprocess
import sys
import tempfile
import venv
import zipfile
from pathlib import Path

from manylinux import PLATFORM

ROOT = Path(__file__).resolve().parents[2]
PATHS = ["direct", "tcp", "ucx", "ucx-tcp"]


def output(folder: Path, *command: object) -> str:
    """Runs a command that inherits no setting of Python, the loader, UCX or kvferry."""
    arguments = [str(argument) for argument in command]
    variables = {"PATH": os.defpath, "HOME": str(folder)}
    result = subprocess.run(arguments, cwd=folder, env=variables, stdout=subprocess.PIPE, text=True, timeout=600)
    if result.returncode != 0:
        sys.exit(f"{result.stdout}{' '.join(arguments)} ended with status {result.returncode}")
    return result.stdout


def audit(wheel: Path, folder: Path) -> None:
    report = json.loads(output(folder, sys.executable, "-m", "auditwheel", "show", "--json", wheel))
    tag = report["overall_tag"]
    if not tag.startswith("manylinux_2_") or int(tag.split("_")[2]) > int(PLATFORM.split("_")[2]):
        sys.exit(f"auditwheel finds that {wheel.name} is only {tag}:\n{json.dumps(report, indent=2)}")
    print(f"auditwheel finds it consistent with {tag}")
    with zipfile.ZipFile(wheel) as archive:
        if tied := [name for name in archive.namelist() if bytes(ROOT / "build") in archive.read(name)]:
            sys.exit(f"These name the build folder: {', '.join(tied)}")


def check_symbols(package: Path, folder: Path) -> None:
    """UCX skips a module that does not load, so no transfer on this machine would show what one lacks."""
    # Only a host with a GPU has NVIDIA's. libucm leaves it to libucs, which loads it, to supply the last.
    expected = re.compile(r"libcuda\.so|libnvidia-ml\.so|symbol: (cu[A-Z]|nvml|kvferry_ucs_.*/libucm\.)")
    for library in package.glob("lib/**/*.so*"):
        missing = re.findall(r".*(?:not found|undefined symbol).*", output(folder, "ldd", "-r", library))
        if problems := [line for line in missing if not expected.search(line)]:
            sys.exit("\n".join([f"{library.name} cannot be loaded:", *problems]))


def run_transfers(environment: Path, folder: Path) -> None:
    script = shutil.copy(Path(__file__).with_name("transfers.py"), folder)
    print(output(folder, environment / "bin" / "python", script), end="")
    for path in PATHS:
        bench = ["bench", "--tokens", 256, "--repeat", 1, "--path", path, "--json"]
        result = json.loads(output(folder, environment / "bin" / "kvferry", *bench))
        if not result["verified"] or result["path"] != path:
            sys.exit(f"kvferry bench --path {path} gave {result}")
        print(f"kvferry bench moved a cache over {path}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wheel", type=Path)
    wheel = parser.parse_args().wheel.resolve()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        audit(wheel, folder)
        environment = folder / "env"
        venv.create(environment, symlinks=True)
        pip = [sys.executable, "-m", "pip", "--python", environment / "bin" / "python"]
        output(folder, *pip, "install", "--no-index", "--root-user-action=ignore", wheel)
        (package,) = environment.glob("lib/python3.*/site-packages/kvferry")
        check_symbols(package, folder)
        run_transfers(environment, folder)


if __name__ == "__main__":
    main()
