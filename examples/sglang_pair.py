"""Serves a chat model from a context server and an SGLang generation server, and asks it some questions.

`./run example-sglang` installs what it needs. It succeeds only if every answer is what one SGLang server gives, and
every prompt's cache moved.
"""

import argparse
import contextlib
import os
import secrets
import signal
import sys
from pathlib import Path

from engines.servers import Server, Vllm, has_gpu, kvferry_config
from engines.sglang_servers import MixedProxy, Sglang, SglangRouter
from vllm_pair import QUESTIONS, chat


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--context", choices=["sglang", "vllm"], default="sglang", help="the engine for the prompts")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument(
        "--logs", type=Path, default=Path("build/example-sglang"), help="a folder for the servers' logs"
    )
    arguments = parser.parse_args()
    model, logs, mixed = arguments.model, arguments.logs, arguments.context == "vllm"
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    os.environ.setdefault("KVFERRY_SECRET", secrets.token_hex(32))
    if mixed and not has_gpu():
        # vLLM's CPU backend keeps its keys transposed.
        os.environ["KVFERRY_SPLIT_KEYS"] = "1"

    with contextlib.ExitStack() as servers:
        started = servers.enter_context
        context: Sglang | Vllm
        if mixed:
            transfer, flags = kvferry_config("kv_producer"), ["--max-model-len", "1024", "--dtype", "float32"]
            context = started(Vllm(model, logs / "context.log", cache_bytes=256 << 20, transfer=transfer, flags=flags))
        else:
            context = started(Sglang(model, logs / "context.log", "prefill"))
        generation = started(Sglang(model, logs / "generation.log", "decode"))
        alone = started(Sglang(model, logs / "alone.log"))
        print(f"Starting a pair of servers, and one to compare it with. Their logs are in {logs}.")
        for server in (context, generation, alone):
            server.wait_until_ready()
        router: Server
        if isinstance(context, Sglang):
            router = started(SglangRouter(context, generation, logs / "router.log"))
        else:
            router = started(MixedProxy(context, generation, logs / "router.log"))
        router.wait_until_ready()
        right = [ask(question, router, generation, alone) for question in QUESTIONS]
    return 0 if all(right) else 1


def ask(question: str, router: Server, generation: Sglang, alone: Sglang) -> bool:
    before = generation.metric("kvferry_transfer_bytes_total", kind="fetch")
    answer = chat(router, question)
    moved = generation.metric("kvferry_transfer_bytes_total", kind="fetch") - before
    text, expected = answer.choices[0].text, chat(alone, question).choices[0].text

    print(f"\n> {question}\n{text}")
    print(f"[first token after {answer.first_token_seconds * 1e3:.0f} ms; {moved / 1e6:.2f} MB of cache moved]")
    print("[one server gives the same text]" if text == expected else f"[WRONG: one server gives {expected!r}]")
    if not moved:
        print("[WRONG: the cache did not move]")
    return bool(text) and text == expected and moved > 0


if __name__ == "__main__":
    sys.exit(main())
