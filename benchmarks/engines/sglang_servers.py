"""SGLang's server and router as child processes on loopback. They run on the CPU, in fp32."""

import importlib.util
import json
import os
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path

from engines.servers import MODEL_NAME, Server, free_port

PYTHON = os.environ.get("KVFERRY_SGLANG_PYTHON") or (sys.executable if importlib.util.find_spec("sglang") else "")
"""SGLang and vLLM need different releases of PyTorch, and so an environment each."""

NO_KERNELS = Path(__file__).with_name("no_kernels")
ON_CPU = {"SGLANG_USE_CPU_ENGINE": "1", "TORCHDYNAMO_DISABLE": "1", "OMP_NUM_THREADS": "1"}

_FLAGS = (
    *("--device", "cpu", "--dtype", "float32", "--attention-backend", "torch_native", "--disable-custom-all-reduce"),
    *("--served-model-name", MODEL_NAME, "--enable-metrics", "--sleep-on-idle", "--grammar-backend", "none"),
)


class Sglang(Server):
    """`mode` is "prefill" or "decode", or None for a server that works alone. `options` are kvferry's."""

    python = PYTHON

    def __init__(
        self,
        model: str | Path,
        log: Path,
        mode: str | None = None,
        *,
        tokens: int = 4096,
        overlap: bool = False,
        flags: Sequence[object] = (),
        options: Mapping[str, object] | None = None,
        variables: Mapping[str, str] | None = None,
        ports: tuple[int, int] | None = None,
    ) -> None:
        port, self.bootstrap_port = ports or (free_port(), free_port())
        command = ["-m", "sglang.launch_server", "--model-path", model, "--max-total-tokens", tokens, *_FLAGS]
        # Servers that start together may otherwise choose the same.
        command += ["--nccl-port", free_port()]
        if not overlap:
            # On a CPU it overlaps nothing, and only delays each result by a step.
            command += ["--disable-overlap-schedule"]
        if mode:
            command += ["--disaggregation-mode", mode, "--disaggregation-transfer-backend", "kvferry"]
            command += ["--disaggregation-bootstrap-port", self.bootstrap_port]
        if mode == "decode":
            command += ["--disaggregation-decode-retraction-backup", "cpu_tensor"]
        environment = ON_CPU | {
            "PYTHONPATH": os.pathsep.join(filter(None, [str(NO_KERNELS), os.environ.get("PYTHONPATH")])),
            "PYTHONUNBUFFERED": "1",
            "GLOO_SOCKET_IFNAME": "lo",
            # Otherwise a server of two ranks wants a NUMA node for each, and NCCL between them.
            "SGLANG_CPU_OMP_THREADS_BIND": "0|0",
            "SGLANG_NCCL_SO_PATH": os.devnull,
            "SGLANG_HOST_IP": "127.0.0.1",
            "SGLANG_ENABLE_HEALTH_ENDPOINT_GENERATION": "0",
            "KVFERRY_SGLANG_OPTIONS": json.dumps(dict(options or {})),
        }
        super().__init__([*command, *flags], port, log, environment | dict(variables or {}))

    def metric(self, name: str, **labels: str) -> float:
        return self.sum_of(f"sglang:{name}", labels)


class SglangRouter(Server):
    """It does not retry, so that a failed transfer shows."""

    python = PYTHON
    health = "/readiness"

    def __init__(self, context: Sglang, generation: Sglang, log: Path) -> None:
        command: list[object] = ["-m", "sglang_router.launch_router", "--pd-disaggregation", "--policy", "round_robin"]
        command += ["--prefill", context.url, context.bootstrap_port, "--decode", generation.url]
        command += ["--disable-retries", "--disable-circuit-breaker", "--disable-health-check"]
        command += ["--prometheus-host", "127.0.0.1", "--prometheus-port", free_port(), "--log-level", "warn"]
        super().__init__([*command, "--worker-startup-check-interval", 1], free_port(), log, {"NO_PROXY": "127.0.0.1"})


class MixedProxy(Server):
    """examples/mixed_proxy.py."""

    def __init__(self, context: Server, generation: Server, log: Path) -> None:
        command = [Path(__file__).parents[2] / "examples/mixed_proxy.py", "--context", context.url]
        bootstrap = ["--bootstrap-port", context.bootstrap_port] if isinstance(context, Sglang) else []
        super().__init__([*command, "--generation", generation.url, *bootstrap], free_port(), log, {})
