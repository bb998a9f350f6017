"""Usage: python -m engines.isolated [--model REPOSITORY] ARGS...

Runs Python with ARGS in a new network namespace that has only loopback, since NIXL and parts of vLLM listen on every
interface. What needs the network comes first: the CPU kernels' sources, and the model.
"""

import importlib.util
import os
import sys

from engines import cpu_kernels, servers
from peers import namespace


def main() -> None:
    arguments = sys.argv[1:]
    if arguments[:1] == ["--model"]:
        from huggingface_hub import snapshot_download

        if not os.environ.get("HF_HUB_OFFLINE"):
            snapshot_download(arguments[1], allow_patterns=["*.json", "*.safetensors", "*.txt", "*.jinja"])
        arguments = arguments[2:]
    if importlib.util.find_spec("vllm") and not servers.has_gpu():
        cpu_kernels.environment()
    os.environ["HF_HUB_OFFLINE"] = "1"
    namespace.enter()
    os.execv(sys.executable, [sys.executable, *arguments])


if __name__ == "__main__":
    main()
