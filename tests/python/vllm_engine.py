"""A vLLM engine without a model: its real configuration, cache planning, tensors, Scheduler and connector plumbing."""

import copy
import functools
import inspect
import json
import os
import pickle
import tempfile
from collections import Counter, defaultdict, deque
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import torch
from safetensors.torch import save_file
from vllm import ModelRegistry, SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    LoadConfig,
    ModelConfig,
    MultiModalConfig,
    ParallelConfig,
    SchedulerConfig,
    VllmConfig,
)
from vllm.distributed.kv_transfer import kv_transfer_state
from vllm.distributed.kv_transfer.kv_connector.factory import KVConnectorFactory
from vllm.distributed.kv_transfer.kv_connector.utils import KVOutputAggregator
from vllm.distributed.kv_transfer.kv_connector.v1 import KVConnectorRole
from vllm.distributed.utils import get_pp_indices
from vllm.model_executor.models.llama import LlamaForCausalLM
from vllm.platforms import current_platform
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_planning, kv_cache_utils
from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

import vllm_model
import vllm_pooled_model

MAX_TOKENS = 256

# On a busy machine, waiting for other threads takes far longer than the work.
torch.set_num_threads(1)

# Without a GPU vLLM has no platform, and only a platform turns on the hybrid cache manager.
type(current_platform).support_hybrid_kv_cache = classmethod(lambda cls: True)

# Otherwise chunked layers keep every token, as full ones do.
os.environ["VLLM_ALLOW_CHUNKED_LOCAL_ATTN_WITH_HYBRID_KV_CACHE"] = "1"

# Otherwise vLLM starts another Python just to look at the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


_FOLDERS = tempfile.TemporaryDirectory()


def write_checkpoint(folder, layers=2, weights=0, **settings):
    """With `weights` of None it has only a config."""
    llama = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 8 * vllm_model.HEAD_SIZE,
        "num_attention_heads": 8,
        "num_key_value_heads": vllm_model.KV_HEADS,
        "num_hidden_layers": layers,
        "vocab_size": vllm_model.VOCABULARY,
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    Path(folder, "config.json").write_text(json.dumps(llama | settings))
    if weights is not None:
        tensors = {"model.layers.0.self_attn.k_proj.weight": torch.arange(64.0) + weights}
        save_file(tensors, Path(folder, "model.safetensors"))
    return str(folder)


def model_config(folder, **options):
    options = {"served_model_name": "stand-in", "dtype": "bfloat16", "max_model_len": MAX_TOKENS} | options
    return ModelConfig(folder, skip_tokenizer_init=True, enforce_eager=True, **options)


@functools.cache
def default_model(layers):
    return model_config(write_checkpoint(Path(_FOLDERS.name, str(layers)), layers))


def layer_module(backend, kind):
    """What the connector asks of a model's layer."""
    return SimpleNamespace(
        get_attn_backend=lambda: SimpleNamespace(get_name=lambda: backend),
        is_draft_layer=kind == "D",
        sliding_window=vllm_model.WINDOW if kind == "W" else None,
    )


class UnencodedRequest(Request):
    """The stand-in model does not look at images."""

    has_encoder_inputs = False


class Worker:
    def __init__(self, config, model, rank, cache_config, order, kernel_block_size, backend):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self.tp = config.parallel_config.tensor_parallel_size
        self.tp_index = rank % self.tp
        self.dcp = config.parallel_config.decode_context_parallel_size
        self.interleave = config.parallel_config.cp_kv_cache_interleave_size
        self.groups = cache_config.kv_cache_groups
        kernel_sizes = [
            group.block_size if _holds_state(group) else kernel_block_size or group.block_size for group in self.groups
        ]
        self.caches = allocate_kv_cache(cache_config, torch.device("cpu"), KVCacheLayout[order], kernel_sizes)
        self.blocks = cache_config.num_blocks
        self.zeroes = cache_config.needs_kv_cache_zeroing
        for name, cache in self.caches.items():
            cache.view(torch.int32).fill_(vllm_model.POISON)
            config.compilation_config.static_forward_context[name] = layer_module(backend, model.kind(name))
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        given = {"kv_cache_config": cache_config, "kv_caches_dict": self.caches, "output_copy_stream": None}
        wanted = inspect.signature(ActiveKVConnector).parameters
        self.hooks = ActiveKVConnector(config, **{name: value for name, value in given.items() if name in wanted})
        kv_transfer_state._KV_CONNECTOR_AGENT = None

    def execute(self, step, model, batch):
        # Each worker gets its own copy, as over vLLM's queues.
        step = copy.copy(step)
        step.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        for group in self.groups if step.new_block_ids_to_zero else ():
            for name in () if _holds_state(group) else group.layer_names:
                self.caches[name].unflatten(0, (self.blocks, -1))[step.new_block_ids_to_zero] = 0
        for source, destination in step.kv_cache_block_copies or ():
            for cache in self.caches.values():
                pages = cache.unflatten(0, (self.blocks, -1))
                pages[destination] = pages[source]
        if not batch:
            return self.hooks.no_forward(step), None

        self.hooks.pre_forward(step)
        for tokens, begin, tables, _ in batch.values():
            for group, table in zip(self.groups, tables, strict=True):
                for name in group.layer_names:
                    model.run(name, self, table, group.block_size, tokens, begin)
        output = ModelRunnerOutput(
            req_ids=list(batch),
            sampled_token_ids=[vllm_model.expected_output(row[0], 1) if row[3] else [] for row in batch.values()],
            kv_connector_output=self.hooks.post_forward(step.finished_req_ids),
        )
        return output, self.hooks.transfer_results_taker()


def _holds_state(group):
    return any(isinstance(spec, MambaSpec) for spec in group.kv_cache_specs.values())


class Engine:
    def __init__(
        self,
        role,
        layers="FF",
        *,
        tp=1,
        pp=1,
        dcp=1,
        interleave=1,
        block_size=16,
        kernel_block_size=None,
        blocks=128,
        order="LBNHC",
        backend="FLASH_ATTN",
        prefix_caching=True,
        max_requests=8,
        on_failure="recompute",
        asynchronous=True,
        model=None,
        load_format="auto",
        drafter=None,
        kv_heads=None,
        engine_id=None,
        quantisation=None,
        cache_dtype="auto",
        **options,
    ):
        pooled = set(layers) <= set(vllm_pooled_model.RATIOS)
        self.model = vllm_pooled_model.Model(layers) if pooled else vllm_model.Model(layers, kv_heads or {})
        model = model or default_model(len(layers.rstrip("D")))
        config = VllmConfig(
            model_config=model,
            load_config=LoadConfig(load_format=load_format),
            device_config=DeviceConfig("cpu"),
            parallel_config=ParallelConfig(
                tensor_parallel_size=tp,
                pipeline_parallel_size=pp,
                decode_context_parallel_size=dcp,
                cp_kv_cache_interleave_size=interleave,
                distributed_executor_backend="mp",
            ),
            cache_config=CacheConfig(
                block_size=block_size, enable_prefix_caching=prefix_caching, num_gpu_blocks_override=blocks
            ),
            scheduler_config=SchedulerConfig(
                max_num_seqs=max_requests,
                max_num_batched_tokens=64,
                max_model_len=max(MAX_TOKENS, model.max_model_len),
                is_encoder_decoder=False,
                async_scheduling=asynchronous,
                disable_hybrid_kv_cache_manager=False,
            ),
            kv_transfer_config=KVTransferConfig(
                kv_connector="KvferryConnector",
                kv_connector_module_path="kvferry.vllm",
                kv_role=role,
                engine_id=engine_id,
                kv_load_failure_policy=on_failure,
                kv_connector_extra_config={"lanes": 1, "staging_bytes": "2MiB", "chunk_bytes": "64KiB", **options},
            ),
        )
        config.cache_config.kv_cache_layout = order
        config.cache_config.cache_dtype = cache_dtype
        if quantisation:
            # vLLM would look for the kernels if it were told sooner.
            config.model_config.quantization = quantisation
        cache_config, cache_configs = self._plan_cache(config, tp, pp)
        config.cache_config.num_gpu_blocks = cache_config.num_blocks
        scheduler_block_size, hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        cache_config.hash_block_size = hash_block_size
        cache_config.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            cache_config, config, scheduler_block_size, hash_block_size
        )
        self.config = config
        # Only the workers hear of a drafter: it has a cache here, but proposes no tokens.
        worker_config = copy.copy(config)
        if layers.endswith("D"):
            draft_model = drafter or default_model(1)
            draft = SimpleNamespace(method="eagle", draft_model_config=draft_model, draft_load_config=None)
            worker_config = SimpleNamespace(**vars(config) | {"speculative_config": draft})
            for name in ("num_reprefillable_tokens", "num_hash_lookahead_tokens"):
                setattr(worker_config, name, getattr(config, name))
        self.workers = [
            Worker(worker_config, self.model, rank, own, order, kernel_block_size, backend)
            for rank, own in enumerate(cache_configs)
        ]
        self.scheduler = (AsyncScheduler if asynchronous else Scheduler)(
            vllm_config=config,
            kv_cache_config=cache_config,
            structured_output_manager=StructuredOutputManager(config),
            block_size=scheduler_block_size,
            hash_block_size=hash_block_size,
            collect_stats=True,
        )
        self._depth = config.max_concurrent_batches if asynchronous else 1
        self._in_flight = deque()

        # The calls that change a running model, with nothing behind them.
        self.core = EngineCore.__new__(EngineCore)
        self.core.vllm_config, self.core.model_executor = config, mock.Mock()
        self.scheduler.connector.set_xfer_handshake_metadata_pp_aware(
            {divmod(rank, tp): worker.connector.get_handshake_metadata() for rank, worker in enumerate(self.workers)}
        )
        self._aggregator = KVOutputAggregator.from_connector(self.scheduler.connector, len(self.workers))
        kv_cache_utils.init_none_hash(sha256)
        self._hasher = kv_cache_utils.get_request_block_hasher(hash_block_size, sha256, 0)
        self._idle_blocks = self.free_blocks

        self.requests = {}
        self.computed = Counter()  # Tokens that each request ran here.
        self.results = {}  # The last output of each finished request.
        self.stats = []

    def _plan_cache(self, config, tp, pp):
        layers = self.model.layer_configs(config)
        numbers = [range(*get_pp_indices(len(self.model.layers), stage, pp)) for stage in range(pp)]
        stages = [{name: layers[name] for name in layers if int(name.split(".")[2]) in own} for own in numbers]
        by_rank = [stage for stage in stages for _ in range(tp)]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, by_rank)
        arguments = config, by_rank, [1 << 30] * len(by_rank), groups
        if hasattr(kv_cache_planning, "plan_kv_cache"):
            return kv_cache_planning.plan_kv_cache(*arguments)
        by_worker = kv_cache_planning.get_kv_cache_configs(*arguments)
        return kv_cache_utils.generate_scheduler_kv_cache_config(by_worker), by_worker

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    @property
    def idle(self):
        return not self.scheduler.has_requests() and not self._in_flight and self.free_blocks == self._idle_blocks

    def totals(self):
        merged = defaultdict(list)
        for data in self.stats:
            for name, rows in data.items():
                merged[name] += rows
        return merged

    def add(self, name, prompt, max_tokens, params, stop=None, **options):
        # The parameters pass through the proxy as JSON.
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, stop_token_ids=stop, extra_args=extra)
        tokens = prompt and list(prompt)
        self.requests[name] = UnencodedRequest(name, tokens, sampling, None, block_hasher=self._hasher, **options)
        self.scheduler.add_request(self.requests[name])
        return self.requests[name]

    def allow_images(self):
        self.config.model_config = copy.copy(self.config.model_config)
        self.config.model_config.multimodal_config = MultiModalConfig(mm_processor_cache_gb=0)

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """As vLLM's engine loop, which if asynchronous queues a step before it has the last one's output."""
        if self.scheduler.should_schedule():
            self._dispatch(self.scheduler.schedule())
            if len(self._in_flight) < self._depth and self.scheduler.should_schedule():
                return
        if self._in_flight:
            self._collect(*self._in_flight.popleft())

    def _dispatch(self, step):
        batch = {}
        for name, count in step.num_scheduled_tokens.items():
            request = self.requests[name]
            end = request.num_computed_tokens
            # The scheduler has not seen the tokens of the steps in flight.
            known = list(request.all_token_ids)
            tokens = (known + vllm_model.expected_output(known, max(0, end - len(known))))[:end]
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            batch[name] = tokens, end - count, tables, end >= len(known)
            self.computed[name] += count
        self._in_flight.append((step, [worker.execute(step, self.model, batch) for worker in self.workers]))

    def _collect(self, step, results):
        outputs = [copy.copy(output) for output, _ in results]
        for output, (_, take_transfer_results) in zip(outputs, results, strict=True):
            if take_transfer_results:
                take_transfer_results(output)
        output = self._aggregator.aggregate(outputs)
        for outputs in self.scheduler.update_from_output(step, output).values():
            self.results |= {result.request_id: result for result in outputs.outputs if result.finished}
            if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.stats.append(json.loads(json.dumps(outputs.scheduler_stats.kv_connector_stats)))

    def close(self):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.connector.shutdown()
