"""Times the first token through vllm-router with kvferry and with vLLM's NixlConnector, on one GPU, in turns.

The model has Llama-3.1-8B's geometry and random weights. Its four servers need about 110 GiB of GPU memory, and with
--small about 10.
"""

import argparse
import contextlib
import json
import os
import secrets
import statistics
import time
from collections import defaultdict
from dataclasses import dataclass, field
from pathlib import Path

from engines import client, models
from engines.servers import Router, Server, Vllm, free_port, kvferry_config
from peers.cases import CONTEXT, GENERATION
from peers.libraries import nixl
from peers.libraries.base import Pairing

# The prompts' length, how many arrive at once, and the rounds.
_CASES = ((1024, 1, 21), (8192, 1, 21), (1024, 16, 7), (8192, 8, 5))
_NEW_TOKENS = 16


@dataclass
class Contender:
    name: str
    entrance: Server
    stages: dict[str, tuple[Vllm, str]] = field(default_factory=dict)  # The histogram of each one's seconds.
    first_tokens: list[float] = field(default_factory=list)

    def totals(self) -> dict[str, tuple[float, float]]:
        """How many requests each stage has had, and their seconds."""
        return {
            stage: (server.metric(f"{histogram}_count"), server.metric(f"{histogram}_sum"))
            for stage, (server, histogram) in self.stages.items()
        }

    def settled_totals(self, before: dict[str, tuple[float, float]], requests: int) -> dict[str, tuple[float, float]]:
        """Metrics may trail the answers. A request that fetched nothing would spoil the comparison."""
        for _ in range(100):
            totals = self.totals()
            if all(count - before[stage][0] == requests for stage, (count, _) in totals.items()):
                return totals
            time.sleep(0.05)
        raise RuntimeError(f"{requests} requests to {self.name} took its counts from {before} to {totals}")

    def burst(self, length: int, together: int) -> list[float]:
        # New prompts each time, so that no prefix is cached.
        prompts = [models.tokens(length, secrets.token_hex()) for _ in range(together)]
        options = {"max_tokens": _NEW_TOKENS, "ignore_eos": True, "stream": True}
        answers = client.at_once(lambda prompt: client.ask(self.entrance, prompt=prompt, **options), prompts)
        return [answer.first_token_seconds for answer in answers]


def start(stack: contextlib.ExitStack, folder: Path, small: bool) -> list[Contender]:
    model = models.write_small(folder / "model") if small else models.write_8b_config(folder / "model")
    flags = ["--max-model-len", "9216", *([] if small else ["--load-format", "dummy"])]
    os.environ.setdefault("KVFERRY_SECRET", secrets.token_hex(32))
    # The settings under which NIXL is fastest in benchmarks/peers.
    setups = nixl.setups(Pairing(same_host=True, gpu_sides=(CONTEXT, GENERATION)))
    (tuned,) = (setup.environment for setup in setups if setup.name == "kvferry's UCX settings")

    def serve(name: str, transfer: dict[str, object], **variables: str) -> Vllm:
        size = (1 if small else 9) << 30
        server = Vllm(
            model, folder / f"{name}.log", cache_bytes=size, transfer=transfer, flags=flags, variables=variables
        )
        stack.enter_context(server)
        return server

    def serve_nixl(role: str) -> Vllm:
        channel = {"VLLM_NIXL_SIDE_CHANNEL_HOST": "127.0.0.1", "VLLM_NIXL_SIDE_CHANNEL_PORT": str(free_port())}
        return serve(f"nixl-{role}", {"kv_connector": "NixlConnector", "kv_role": role}, **tuned, **channel)

    roles = ("kv_producer", "kv_consumer")
    pairs = {
        ("kvferry", "kvferry_fetch_seconds"): [serve(f"kvferry-{role}", kvferry_config(role)) for role in roles],
        ("NIXL", "nixl_xfer_time_seconds"): [serve_nixl(role) for role in roles],
    }
    contenders: list[Contender] = []
    for (name, histogram), (context, generation) in pairs.items():
        context.wait_until_ready()
        generation.wait_until_ready()
        router = stack.enter_context(Router(context, generation, folder / f"{name}-router.log"))
        router.wait_until_ready()
        if not contenders:
            contenders.append(Contender("One server", context))
        stages = {
            "context": (context, "time_to_first_token_seconds"),
            "generation": (generation, "time_to_first_token_seconds"),
            "its queue": (generation, "request_queue_time_seconds"),
            "fetch": (generation, histogram),
            "first step": (generation, "request_prefill_time_seconds"),
        }
        contenders.append(Contender(name, router, stages))
    return contenders


def measure(contenders: list[Contender], length: int, together: int, rounds: int) -> dict[str, dict[str, object]]:
    for contender in contenders:
        contender.burst(length, together)
        contender.first_tokens = []
    seconds: dict[str, dict[str, float]] = {contender.name: defaultdict(float) for contender in contenders}
    for turn in range(rounds):
        # In both orders, since the GPU's clocks depend on what came before.
        for contender in contenders if turn % 2 else reversed(contenders):
            before = contender.totals()
            contender.first_tokens += contender.burst(length, together)
            for stage, (_, total) in contender.settled_totals(before, together).items():
                seconds[contender.name][stage] += total - before[stage][1]

    results: dict[str, dict[str, object]] = {}
    for contender in contenders:
        times = [value * 1e3 for value in contender.first_tokens]
        means = {stage: total / len(times) * 1e3 for stage, total in seconds[contender.name].items()}
        results[contender.name] = {"first_token_ms": times, "mean_ms": means}
        low, median, high = statistics.quantiles(times, n=4)
        line = f"{together:2} x {length}  {contender.name:10} {median:7.1f} ({low:.1f} to {high:.1f})"
        print(line, *(f"{stage} {mean:.1f}" for stage, mean in means.items()), sep="  ", flush=True)
    return results


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--folder", type=Path, default=Path("build/first-token"), help="for the logs and results.json")
    parser.add_argument("--small", action="store_true", help="use a tiny model, which leaves mostly the overheads")
    parser.add_argument("--case", nargs=3, type=int, action="append", metavar=("TOKENS", "AT_ONCE", "ROUNDS"))
    arguments = parser.parse_args()
    with contextlib.ExitStack() as stack:
        contenders = start(stack, arguments.folder, arguments.small)
        print("Milliseconds to the first token: the median, the quartiles, and the mean of each stage.", flush=True)
        results = {f"{case[1]} x {case[0]}": measure(contenders, *case) for case in arguments.case or _CASES}
        (arguments.folder / "results.json").write_text(json.dumps(results))


if __name__ == "__main__":
    main()
