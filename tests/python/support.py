"""Shared by the tests, and by the processes that they start. It needs neither PyTorch nor NumPy."""

import json
import os
import random
import select
import subprocess
import sys
import textwrap
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]

# Seconds after which a test gives up. Nothing that works comes near it.
PATIENCE = 300

# Keeps a transceiver cheap to start.
SMALL = {"lanes": 1, "staging_bytes": "4MiB", "chunk_bytes": "256KiB"}


def prompt_of(length, seed=0):
    return random.Random(seed).choices(range(3, 500), k=length)


def environment(**variables):
    path = [str(Path(__file__).parent), *filter(None, os.environ.get("PYTHONPATH", "").split(os.pathsep))]
    return {**os.environ, "PYTHONPATH": os.pathsep.join(map(os.path.abspath, path)), **variables}


def run_python(source, python=sys.executable, **options):
    """Runs a program that must succeed, and gives its output."""
    options.setdefault("env", environment())
    result = subprocess.run(
        [python, "-c", textwrap.dedent(source)], capture_output=True, text=True, timeout=PATIENCE, **options
    )
    assert result.returncode == 0, f"exit status {result.returncode}\n{result.stdout}\n{result.stderr}"
    return result


def read_line(process):
    assert select.select([process.stdout], [], [], PATIENCE)[0], "the process did not answer"
    line = process.stdout.readline()
    assert line, f"the process ended with status {process.wait()}"
    return line


def stop(process):
    """Waits for a process that has been told to end."""
    try:
        return process.wait(PATIENCE)
    finally:
        process.kill()
        process.stdout.close()


class Remote:
    """An object of a class in another process, whose methods take and give JSON."""

    def __init__(self, module, name, **variables):
        source = f"import support, {module}; support.serve({module}.{name}())"
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        self.process = subprocess.Popen([sys.executable, "-c", source], env=environment(**variables), **pipes)

    def begin(self, method, *arguments):
        print(json.dumps([method, *arguments]), file=self.process.stdin, flush=True)

    def end(self):
        return json.loads(read_line(self.process))

    def call(self, method, *arguments):
        self.begin(method, *arguments)
        return self.end()

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self.process.stdin.close()
        assert stop(self.process) == 0


def serve(target):
    # Libraries print to standard output too.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        method, *arguments = json.loads(line)
        print(json.dumps(getattr(target, method)(*arguments)), file=answers, flush=True)
