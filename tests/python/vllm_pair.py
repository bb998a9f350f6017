"""Two stand-in engines, driven as a prefill/decode router drives a pair."""

import time

from support import PATIENCE
from vllm_engine import Engine
from vllm_model import HEAD_SIZE, KV_HEADS, expected_output

# What the router sends with the prompt.
FOR_REMOTE_DECODE = {"do_remote_decode": True, "do_remote_prefill": False, "remote_engine_id": None}
BYTES_PER_TOKEN = 2 * KV_HEADS * 2 * HEAD_SIZE * 2


class Pair:
    def __init__(self, layers, context, generation):
        self.context = Engine("kv_producer", **{"layers": layers, "lease": 2 * PATIENCE} | context)
        self.generation = Engine("kv_consumer", **{"layers": layers} | generation)

    def close(self):
        self.context.close()
        self.generation.close()

    def run(self, until, engines=None):
        deadline = time.monotonic() + PATIENCE
        while not until():
            assert time.monotonic() < deadline, "the engines made no progress"
            for engine in engines or (self.context, self.generation):
                engine.step()
            time.sleep(0.001)

    def prefill(self, name, prompt, earlier=None, **options):
        """`earlier` is what the generation side answered in the turn before."""
        self.context.add(f"context-{name}", prompt, 1, earlier or FOR_REMOTE_DECODE, **options)
        self.run(lambda: f"context-{name}" in self.context.results, None if earlier else [self.context])
        return self.context.results[f"context-{name}"].kv_transfer_params

    def decode(self, name, prompt, params, tokens=4, **options):
        """Checks the output, and returns how many prompt tokens the generation side computed."""
        self.generation.add(name, prompt, tokens, params, **options)
        return self.finish(name, prompt, tokens)

    def finish(self, name, prompt, tokens=4):
        self.run(lambda: name in self.generation.results)
        assert list(self.generation.requests[name].output_token_ids) == expected_output(prompt, tokens)
        return self.generation.computed[name] - (tokens - 1)

    def serve(self, name, prompt, **options):
        return self.decode(name, prompt, self.prefill(name, prompt, **options), **options)

    def settle(self):
        """Every block on both sides is free again. Leases outlast PATIENCE, so none can have come back by expiring."""
        self.run(lambda: self.context.idle and self.generation.idle)

    def failures(self):
        return {code for _, code in self.generation.totals()["failures"]}

    def fetched_bytes(self):
        return [row[1] for row in self.generation.totals()["fetches"]]

    def faults(self):
        """The codes that the generation side's gauge shows."""
        latest = {code: in_force for _, code, in_force in self.generation.totals()["faults"]}
        return {code for code, in_force in latest.items() if in_force}
