"""Real vLLM servers of one small model: one that works alone, as the reference, and pairs behind vllm-router."""

import contextlib
import math
import re
import time

import pytest

from engines import client, models
from engines.servers import CPU_BLOCK_TOKENS, Router, Vllm, has_gpu, kvferry_config

PATIENCE = 300
MOST_TOKENS = 2048
STEP_TOKENS = 512

# Room for a few long requests, so that a crowd has to queue.
GENERATION_TOKENS = 6144

_LIVE = {"VLLM_ALLOW_RUNTIME_LORA_UPDATING": "1", "VLLM_SERVER_DEV_MODE": "1"}
_ELEMENTS_PER_TOKEN = 2 * math.prod(
    models.SMALL[size] for size in ("num_hidden_layers", "num_key_value_heads", "head_dim")
)
_BYTES_PER_TOKEN = _ELEMENTS_PER_TOKEN * (2 if has_gpu() else 4)


def wait_for(condition, what):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, f"waited in vain for {what}"
        time.sleep(0.05)


def moved(*lengths):
    """The tokens' worth of bytes that these take. The CPU backend's blocks are opaque, and move whole."""
    unit = 1 if has_gpu() else CPU_BLOCK_TOKENS
    return sum(math.ceil(length / unit) * unit for length in lengths)


def assert_same(answers, expected):
    """A GPU's kernels are batch-invariant here. A CPU's sums differ in their last bits with the batch."""
    assert len(answers) == len(expected)
    for answer, reference in zip(answers, expected, strict=True):
        assert [choice.text for choice in answer.choices] == [choice.text for choice in reference.choices]
        for ours, theirs in zip(answer.choices, reference.choices, strict=True):
            assert ours.text
            assert ours.logprobs == (theirs.logprobs if has_gpu() else pytest.approx(theirs.logprobs, abs=1e-3))


class Cluster:
    def __init__(self, folder):
        self.folder = folder
        self.model = models.write_small(folder / "model")
        self._stack = contextlib.ExitStack()
        self._started = 0

    def close(self):
        self._stack.close()

    def serve(self, name, role=None, *, model=None, tp=1, port=None, live=False, flags=(), **options):
        """A `live` server can be given adapters and weights while it runs."""
        self._started += 1
        tokens = GENERATION_TOKENS if role == "kv_consumer" else 65536
        sizes = ["--max-model-len", MOST_TOKENS, "--max-num-batched-tokens", STEP_TOKENS, "--max-num-seqs", 64]
        transfer = role and kvferry_config(role, **options) | {"kv_load_failure_policy": "recompute"}
        server = Vllm(
            model or self.model,
            self.folder / f"{self._started}-{name}.log",
            cache_bytes=tokens * _BYTES_PER_TOKEN // tp,
            transfer=transfer,
            flags=[*sizes, *flags, "--tensor-parallel-size", tp, *(["--enable-lora"] if live else [])],
            variables=({"VLLM_BATCH_INVARIANT": "1"} if has_gpu() else {}) | (_LIVE if live else {}),
            port=port,
        )
        return self._stack.enter_context(server)

    def pair(self, context, generation):
        context.wait_until_ready()
        generation.wait_until_ready()
        self._started += 1
        router = self._stack.enter_context(Router(context, generation, self.folder / f"{self._started}-router.log"))
        router.wait_until_ready()
        return Pair(context, generation, router)


class Pair:
    def __init__(self, context, generation, router):
        self.context, self.generation, self.router = context, generation, router

    def ask(self, **body):
        return client.ask(self.router, **body)

    def prefill(self, **body):
        """The router's first half."""
        body |= {"max_tokens": 1, "kv_transfer_params": {"do_remote_decode": True}}
        return client.ask(self.context, **body).transfer_params

    def counters(self):
        generation = self.generation
        return {
            "fetches": generation.metric("kvferry_transfers_succeeded_total", kind="fetch"),
            "tokens moved": generation.metric("kvferry_transfer_bytes_total", kind="fetch") / _BYTES_PER_TOKEN,
            "tokens computed": generation.metric("prompt_tokens_by_source_total", source="local_compute"),
            "preemptions": generation.metric("num_preemptions_total"),
            "failures": sum(side.metric("kvferry_transfers_failed_total") for side in (self.context, generation)),
        }

    @contextlib.contextmanager
    def counting(self):
        """Gives the counters' growth, once every block is free again."""
        before, growth = self.counters(), {}
        yield growth
        self.settle()
        growth |= {name: value - before[name] for name, value in self.counters().items()}

    def settle(self):
        for side in (self.context, self.generation):
            wait_for(lambda side=side: side.metric("kv_cache_usage_perc") == 0, f"the blocks of {side.log.name}")


def worker_addresses(server):
    return re.findall(r"kvferry rank \d+ of .* is at (\S+):", server.log.read_text())
