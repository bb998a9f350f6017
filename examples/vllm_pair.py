"""Serves a chat model from a context and a generation vLLM server behind vllm-router, and asks it some questions.

`./run example-vllm` installs what it needs. It succeeds only if every answer is what one server gives, and every
prompt's cache moved.
"""

import argparse
import contextlib
import os
import secrets
import signal
import sys
from pathlib import Path

from engines import client
from engines.servers import Router, Server, Vllm, has_gpu, kvferry_config

STORY = (
    "The ferry Marguerite leaves Oban at seven each morning. She carries forty cars and three hundred people, and "
    "calls at Lismore, Coll and Tiree before she turns for home. Her captain is Ishbel Munro."
)
QUESTIONS = ("What is the capital of France?", f"{STORY} Who is the captain?", "Write one sentence about the sea.")


def chat(server: Server, question: str, **options: object) -> client.Answer:
    return client.ask(server, messages=[{"role": "user", "content": question}], max_tokens=24, stream=True, **options)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="on a CPU, with heads of 64")
    parser.add_argument("--logs", type=Path, default=Path("build/example-vllm"), help="a folder for the servers' logs")
    arguments = parser.parse_args()
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))

    os.environ.setdefault("KVFERRY_SECRET", secrets.token_hex(32))
    if has_gpu():
        # Without this, even one server's answer depends on how it batches.
        os.environ["VLLM_BATCH_INVARIANT"] = "1"

    with contextlib.ExitStack() as servers:

        def serve(name: str, role: str) -> Vllm:
            log, flags = arguments.logs / f"{name}.log", ["--max-model-len", "1024", "--max-num-seqs", "8"]
            server = Vllm(arguments.model, log, cache_bytes=256 << 20, transfer=kvferry_config(role), flags=flags)
            return servers.enter_context(server)

        context, generation = serve("context", "kv_producer"), serve("generation", "kv_consumer")
        print(f"Starting two vLLM servers on the {'GPU' if has_gpu() else 'CPU'}. Their logs are in {arguments.logs}.")
        context.wait_until_ready()
        generation.wait_until_ready()
        router = servers.enter_context(Router(context, generation, arguments.logs / "router.log"))
        router.wait_until_ready()
        right = [ask(question, router, context, generation) for question in QUESTIONS]
    return 0 if all(right) else 1


def ask(question: str, router: Server, context: Vllm, generation: Vllm) -> bool:
    def counters() -> list[float]:
        fetched = generation.metric("kvferry_transfer_bytes_total", kind="fetch")
        computed = generation.metric("prompt_tokens_by_source_total", source="local_compute")
        return [fetched, generation.metric("kvferry_fetch_seconds_sum"), computed]

    before = counters()
    answer = chat(router, question)
    moved, seconds, computed = (after - earlier for after, earlier in zip(counters(), before, strict=True))
    # Asked directly, the context server does all the work. The salt keeps it from reusing the cache that moved.
    text, alone = answer.choices[0].text, chat(context, question, cache_salt="alone").choices[0].text

    print(f"\n> {question}\n{text}")
    print(
        f"[first token after {answer.first_token_seconds * 1e3:.0f} ms; {moved / 1e6:.2f} MB of cache moved in "
        f"{seconds * 1e3:.1f} ms; {computed:.0f} prompt tokens did not]"
    )
    print("[one server gives the same text]" if text == alone else f"[WRONG: one server gives {alone!r}]")
    if not moved or computed:
        print("[WRONG: the cache did not move]")
    return bool(text) and text == alone and moved > 0 and not computed


if __name__ == "__main__":
    sys.exit(main())
