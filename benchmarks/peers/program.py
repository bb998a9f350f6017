"""kvferry measured by its own command, for a host that lacks the Python package.

The geometry, layout and timed span are the same. The shuffle, the contents and their check are the command's own.
"""

import json
import subprocess
from typing import Any

from .cases import Workload
from .libraries.base import Setup
from .processes import MeasurementError, Sample

_SAMPLES = 5


class Program:
    failure = ""
    """Always empty: a run that fails leaves nothing behind that the next would need."""

    def __init__(self, program: str, setup: Setup, gpu: bool, timeout: float) -> None:
        self.setup = setup
        self._program = program
        self._gpu = gpu
        self._timeout = timeout

    def load(self, workload: Workload) -> None:
        self._is_trace = workload.trace is not None
        case = workload.case
        self._command = [self._program]
        if workload.trace is not None:
            self._command += ["replay", str(workload.trace), f"--requests={len(workload.request_blocks)}"]
            self._command += ["--in-flight=1"]
        else:
            repeat = 100 if workload.is_one_block else _SAMPLES
            self._command += ["bench", f"--tokens={workload.request_blocks[0] * case.block_size}", f"--repeat={repeat}"]
        self._command += [
            f"--model={case.model}",
            f"--block-size={case.block_size}",
            f"--context=tp={case.context_tp}",
            f"--generation=tp={case.generation_tp}",
            f"--memory={'cuda:0' if self._gpu else 'host'}",
            f"--path={self.setup.options['path']}",
            f"--compression={self.setup.options['compression']}",
            f"--data={workload.data}",
            "--layout=head-major",
            "--json",
        ]
        self._result: dict[str, Any] = {}

    def connect(self) -> None:
        """Each run of the command starts its own ranks."""

    def describe(self) -> dict[str, Any]:
        names = ("versions", "lanes", "chunk_bytes", "path", "link", "reason", "ceiling", "ceiling_gb_per_s")
        return {"command": self._command} | {name: self._result[name] for name in names if name in self._result}

    def sample(self, operation: str, share: float) -> list[Sample]:
        """The samples of one run, which has its own warm-up."""
        try:
            done = subprocess.run(self._command, capture_output=True, text=True, timeout=self._timeout, check=False)
        except (OSError, subprocess.TimeoutExpired) as error:
            raise MeasurementError(str(error)) from None
        if done.returncode != 0:
            raise MeasurementError(f"the command ended with {done.returncode}: {done.stderr.strip()[-300:]}")
        result = self._result = json.loads(done.stdout)
        if self._is_trace:
            return [Sample(result["bytes"], result["bytes"] / result["gb_per_s"] / 1e9, result["wire_bytes"])]
        return [Sample(result["bytes"], micros / 1e6, result["wire_bytes"]) for micros in result["samples_us"]]

    def close(self) -> None:
        """Nothing outlives a run of the command."""
