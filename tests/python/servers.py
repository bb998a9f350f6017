"""Starts `kvferry serve` through the package's own command."""

import contextlib
import json
import subprocess
import sys

from support import read_line, stop

MODEL = "layers=2,kv_heads=4,head_size=8"


@contextlib.contextmanager
def serving(role, tp, *more):
    """Gives each rank's URL. Later flags win."""
    flags = [f"--role={role}", f"--model={MODEL}", "--kv-dtype=fp32", "--memory=host", "--cache-size=64MiB"]
    flags += [f"--parallel=tp={tp}", "--listen=127.0.0.1:0", "--http=127.0.0.1:0", "--drain-timeout=0s"]
    command = [sys.executable, "-m", "kvferry", "serve", *flags, *more]
    processes = [
        subprocess.Popen([*command, f"--rank={rank}"], stdout=subprocess.PIPE, text=True) for rank in range(tp)
    ]
    try:
        yield [json.loads(read_line(process))["http"] for process in processes]
    finally:
        for process in processes:
            process.terminate()
        statuses = [stop(process) for process in processes]
    assert statuses == [0] * tp
