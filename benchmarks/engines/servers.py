"""`vllm serve` and `vllm-router` as child processes on loopback."""

import contextlib
import functools
import json
import os
import random
import re
import signal
import socket
import subprocess
import sys
import time
import urllib.request
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from engines import cpu_kernels

if TYPE_CHECKING:
    from typing_extensions import Self

MODEL_NAME = "model"
CPU_BLOCK_TOKENS = 32

_START_SECONDS = 900
_STOP_SECONDS = 20
_COMMON = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_SOCKET_IFNAME": "lo",
    "PYTHONUNBUFFERED": "1",
}
# The sampler would spend longer on compiling its few functions than it ever saves here.
_ON_CPU = {"VLLM_CPU_OMP_THREADS_BIND": "nobind", "OMP_NUM_THREADS": "1", "TORCHDYNAMO_DISABLE": "1"}

# A server binds its ports long after they are chosen. So each is given once, from below the ranges in which the kernel
# and SGLang choose, and with room for ranks that add their numbers to it.
_PORTS = iter(range(random.randrange(10_000, 15_000), 22_000, 8))

# Ignores any proxy in the environment.
http = urllib.request.build_opener(urllib.request.ProxyHandler({}))


@functools.cache
def has_gpu() -> bool:
    try:
        return subprocess.run(["nvidia-smi", "-L"], capture_output=True, check=False).returncode == 0
    except OSError:
        return False


def free_port() -> int:
    for port in _PORTS:
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            return port
    raise RuntimeError("there is no free port left for a server")


def kvferry_config(role: str, **options: object) -> dict[str, object]:
    """For --kv-transfer-config."""
    return {
        "kv_connector": "KvferryConnector",
        "kv_connector_module_path": "kvferry.vllm",
        "kv_role": role,
        "kv_connector_extra_config": options,
    }


class Server:
    """Starts at once. Leaving it as a context manager stops it, with all that it started."""

    python = sys.executable
    health = "/health"

    def __init__(self, command: Sequence[object], port: int, log: Path, variables: Mapping[str, str]) -> None:
        self.port, self.url, self.log = port, f"http://127.0.0.1:{port}", log
        log.parent.mkdir(parents=True, exist_ok=True)
        with log.open("w") as output:
            self._process = subprocess.Popen(
                [self.python, *map(str, command), "--host", "127.0.0.1", "--port", str(port)],
                env={**os.environ, **variables},
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=subprocess.STDOUT,
                start_new_session=True,
            )

    def wait_until_ready(self) -> None:
        deadline = time.monotonic() + _START_SECONDS
        while self._process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError), http.open(f"{self.url}{self.health}", timeout=5):
                return
            time.sleep(0.25)
        tail = "\n".join(self.log.read_text(errors="replace").splitlines()[-40:])
        raise RuntimeError(f"the server did not start. {self.log} ends with:\n{tail}")

    def sum_of(self, metric: str, labels: Mapping[str, str]) -> float:
        """Over the metric's series that have these labels."""
        with http.open(f"{self.url}/metrics", timeout=60) as answer:
            series = re.findall(rf"^{metric}(\{{.*\}})? (\S+)$", answer.read().decode(), re.MULTILINE)
        wanted = [f'{label}="{value}"' for label, value in labels.items()]
        return sum(float(value) for given, value in series if all(label in given for label in wanted))

    def kill(self) -> None:
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self._process.pid, signal.SIGKILL)
        self._process.wait()

    def stop(self) -> None:
        if self._process.poll() is None:
            self._process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                self._process.wait(_STOP_SECONDS)
            self.kill()

    def __enter__(self) -> "Self":
        return self

    def __exit__(self, *exception: object) -> None:
        self.stop()


class Vllm(Server):
    """On a GPU it has vLLM's defaults, other than a fixed cache size, which lets servers share the GPU."""

    def __init__(
        self,
        model: str | Path,
        log: Path,
        *,
        cache_bytes: int,
        transfer: Mapping[str, object] | None = None,
        flags: Sequence[object] = (),
        variables: Mapping[str, str] | None = None,
        port: int | None = None,
    ) -> None:
        command = ["-m", "vllm.entrypoints.cli.main", "serve", model, "--served-model-name", MODEL_NAME]
        command += ["--kv-cache-memory-bytes", str(cache_bytes), "--gpu-memory-utilization", "0.05"]
        environment = dict(_COMMON)
        if not has_gpu():
            # In 32 bits, so that a server's answer does not depend on its batches.
            command += ["--enforce-eager", "--dtype", "float32", "--block-size", str(CPU_BLOCK_TOKENS)]
            environment |= cpu_kernels.environment() | _ON_CPU
        if transfer:
            command += ["--kv-transfer-config", json.dumps(transfer)]
        super().__init__([*command, *flags], port or free_port(), log, environment | dict(variables or {}))

    def metric(self, name: str, **labels: str) -> float:
        return self.sum_of(f"vllm:{name}", labels)


class Router(Server):
    """Its default hand-over is that of vLLM's NixlConnector, which kvferry follows."""

    def __init__(self, context: Server, generation: Server, log: Path, flags: Sequence[object] = ()) -> None:
        command = ["-m", "vllm_router.launch_router", "--vllm-pd-disaggregation", "--policy", "round_robin"]
        command += ["--prefill", context.url, "--decode", generation.url, "--worker-startup-check-interval", "1"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", str(free_port()), "--log-level", "warning"]
        super().__init__([*command, *flags], free_port(), log, {"NO_PROXY": "127.0.0.1"})
