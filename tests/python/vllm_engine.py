"""A vLLM engine without a model: its real configuration, cache planning, tensors, Scheduler and connector plumbing."""

import copy
import functools
import json
import pickle
import tempfile
from collections import Counter, defaultdict
from pathlib import Path

import torch
from vllm import ModelRegistry, SamplingParams
from vllm.config import (
    CacheConfig,
    DeviceConfig,
    KVTransferConfig,
    ModelConfig,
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
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.kv_cache_interface import MambaSpec
from vllm.v1.kv_cache_layout import KVCacheLayout
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request, RequestStatus
from vllm.v1.structured_output import StructuredOutputManager
from vllm.v1.worker.gpu.kv_connector import ActiveKVConnector
from vllm.v1.worker.utils import allocate_kv_cache

import vllm_model

MAX_TOKENS = 256

# Without a GPU vLLM has no platform, and only a platform turns on the hybrid cache manager.
type(current_platform).support_hybrid_kv_cache = classmethod(lambda cls: True)

# Otherwise vLLM starts another Python just to look at the class.
ModelRegistry.register_model("LlamaForCausalLM", LlamaForCausalLM)


@functools.cache
def model_config(layers):
    llama = {
        "architectures": ["LlamaForCausalLM"],
        "model_type": "llama",
        "hidden_size": 8 * vllm_model.HEAD_SIZE,
        "num_attention_heads": 8,
        "num_key_value_heads": vllm_model.KV_HEADS,
        "num_hidden_layers": layers,
        "vocab_size": vllm_model.VOCABULARY,
    }
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(llama))
        return ModelConfig(
            folder,
            served_model_name="stand-in",
            skip_tokenizer_init=True,
            dtype="bfloat16",
            max_model_len=MAX_TOKENS,
            enforce_eager=True,
        )


class Backend:
    """What the connector asks of a model's attention layer."""

    def __init__(self, name):
        self.get_name = lambda: name
        self.get_attn_backend = lambda: self


class Worker:
    def __init__(self, config, rank, cache_config, order, kernel_block_size, backend):
        config = copy.copy(config)
        config.parallel_config = copy.copy(config.parallel_config)
        config.parallel_config.rank = rank
        self.tp = config.parallel_config.tensor_parallel_size
        self.tp_index = rank % self.tp
        self.groups = cache_config.kv_cache_groups
        kernel_sizes = [
            group.block_size
            if isinstance(group.distinct_specs[0], MambaSpec)
            else kernel_block_size or group.block_size
            for group in self.groups
        ]
        self.caches = allocate_kv_cache(cache_config, torch.device("cpu"), KVCacheLayout[order], kernel_sizes)
        self.blocks = cache_config.num_blocks
        config.compilation_config.static_forward_context.update(dict.fromkeys(self.caches, Backend(backend)))
        self.connector = KVConnectorFactory.create_connector(config, KVConnectorRole.WORKER, cache_config)
        kv_transfer_state._KV_CONNECTOR_AGENT = self.connector
        self.hooks = ActiveKVConnector(config, self.caches)
        kv_transfer_state._KV_CONNECTOR_AGENT = None

    def execute(self, step, model, batch):
        # Each worker gets its own copy, as over vLLM's queues.
        step = copy.copy(step)
        step.kv_connector_metadata = pickle.loads(pickle.dumps(step.kv_connector_metadata))
        for source, destination in step.kv_cache_block_copies or ():
            for cache in self.caches.values():
                pages = cache.unflatten(0, (self.blocks, -1))
                pages[destination] = pages[source]
        if not batch:
            return self.hooks.no_forward(step)

        self.hooks.pre_forward(step)
        for tokens, begin, tables, _ in batch.values():
            for group, table in zip(self.groups, tables, strict=True):
                for name in group.layer_names:
                    model.run(name, self.caches[name], table, group.block_size, tokens, begin, self.tp, self.tp_index)
        output = ModelRunnerOutput(
            req_ids=list(batch),
            sampled_token_ids=[vllm_model.expected_output(row[0], 1) if row[3] else [] for row in batch.values()],
            kv_connector_output=self.hooks.post_forward(step.finished_req_ids),
        )
        if take_results := self.hooks.transfer_results_taker():
            take_results(output)
        return output


class Engine:
    def __init__(
        self,
        role,
        layers="FF",
        *,
        tp=1,
        pp=1,
        block_size=16,
        kernel_block_size=None,
        blocks=128,
        order="LBNHC",
        backend="FLASH_ATTN",
        prefix_caching=True,
        max_requests=8,
        on_failure="recompute",
        **options,
    ):
        self.model = vllm_model.Model(layers)
        config = VllmConfig(
            model_config=model_config(len(layers)),
            device_config=DeviceConfig("cpu"),
            parallel_config=ParallelConfig(
                tensor_parallel_size=tp, pipeline_parallel_size=pp, distributed_executor_backend="mp"
            ),
            cache_config=CacheConfig(
                block_size=block_size, enable_prefix_caching=prefix_caching, num_gpu_blocks_override=blocks
            ),
            scheduler_config=SchedulerConfig(
                max_num_seqs=max_requests,
                max_num_batched_tokens=64,
                max_model_len=MAX_TOKENS,
                is_encoder_decoder=False,
                async_scheduling=False,
                disable_hybrid_kv_cache_manager=False,
            ),
            kv_transfer_config=KVTransferConfig(
                kv_connector="KvferryConnector",
                kv_connector_module_path="kvferry.vllm",
                kv_role=role,
                kv_load_failure_policy=on_failure,
                kv_connector_extra_config={"lanes": 1, "staging_bytes": "2MiB", "chunk_bytes": "64KiB", **options},
            ),
        )
        config.cache_config.kv_cache_layout = order
        cache_configs = self._plan_cache(config, tp, pp)
        cache_config = kv_cache_utils.generate_scheduler_kv_cache_config(cache_configs)
        config.cache_config.num_gpu_blocks = cache_config.num_blocks
        scheduler_block_size, hash_block_size = kv_cache_utils.resolve_kv_cache_block_sizes(cache_config, config)
        cache_config.hash_block_size = hash_block_size
        cache_config.cache_hit_alignment_tokens = kv_cache_utils.resolve_cache_hit_alignment_tokens(
            cache_config, config, scheduler_block_size, hash_block_size
        )
        self.config = config
        self.workers = [
            Worker(config, rank, own, order, kernel_block_size, backend) for rank, own in enumerate(cache_configs)
        ]
        self.scheduler = Scheduler(
            config,
            cache_config,
            StructuredOutputManager(config),
            scheduler_block_size,
            hash_block_size,
            collect_stats=True,
        )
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
        layers = list(self.model.layer_configs(config).items())
        stages = [dict(layers[slice(*get_pp_indices(len(layers), stage, pp))]) for stage in range(pp)]
        by_rank = [stage for stage in stages for _ in range(tp)]
        groups = kv_cache_planning.get_global_kv_cache_groups(config, by_rank)
        return kv_cache_planning.get_kv_cache_configs(config, by_rank, [1 << 30] * len(by_rank), groups)

    @property
    def free_blocks(self):
        return self.scheduler.kv_cache_manager.block_pool.get_num_free_blocks()

    @property
    def idle(self):
        return not self.scheduler.has_requests() and self.free_blocks == self._idle_blocks

    def totals(self):
        merged = defaultdict(list)
        for data in self.stats:
            for name, rows in data.items():
                merged[name] += rows
        return merged

    def add(self, name, prompt, max_tokens, params, **options):
        # The parameters pass through the proxy as JSON.
        extra = {"kv_transfer_params": json.loads(json.dumps(params))}
        sampling = SamplingParams(max_tokens=max_tokens, ignore_eos=True, extra_args=extra)
        self.requests[name] = Request(name, list(prompt), sampling, None, block_hasher=self._hasher, **options)
        self.scheduler.add_request(self.requests[name])
        return self.requests[name]

    def abort(self, name):
        self.scheduler.finish_requests(name, RequestStatus.FINISHED_ABORTED)

    def step(self):
        """As vLLM's engine loop, this does nothing unless the scheduler says that there is work."""
        if not self.scheduler.has_requests():
            return
        step = self.scheduler.schedule()
        batch = {}
        for name, count in step.num_scheduled_tokens.items():
            request = self.requests[name]
            end = request.num_computed_tokens
            tables = self.scheduler.kv_cache_manager.get_block_ids(name)
            batch[name] = list(request.all_token_ids[:end]), end - count, tables, end == request.num_tokens
            self.computed[name] += count
        output = self._aggregator.aggregate([copy.copy(w.execute(step, self.model, batch)) for w in self.workers])
        for outputs in self.scheduler.update_from_output(step, output).values():
            self.results |= {result.request_id: result for result in outputs.outputs if result.finished}
            if outputs.scheduler_stats and outputs.scheduler_stats.kv_connector_stats:
                self.stats.append(json.loads(json.dumps(outputs.scheduler_stats.kv_connector_stats)))

    def close(self):
        self.scheduler.shutdown()
        for worker in self.workers:
            worker.connector.shutdown()
