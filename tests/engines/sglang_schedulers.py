"""SGLang's schedulers in one process, for the caches and topologies that its CPU server cannot run.

The pools, allocators, requests, first-token buffers and the queues' methods that deal with a back end are SGLang's own.
The event loop, the choice of pages and the forward pass are ours: it writes values that depend on the prompt, the
layer, the head in the whole model and the token.
"""

import json
import os
import time
from array import array
from dataclasses import dataclass
from types import SimpleNamespace
from unittest import mock

import torch
from sglang.srt.configs.mamba_utils import Mamba2CacheParams, Mamba2StateShape
from sglang.srt.disaggregation import decode, prefill, utils
from sglang.srt.disaggregation.base.conn import KVPoll
from sglang.srt.distributed.utils import get_pp_indices
from sglang.srt.managers.req import Req
from sglang.srt.managers.scheduler_components.request_list import IndexedReqList, ListKind
from sglang.srt.mem_cache import memory_pool
from sglang.srt.mem_cache.allocator.paged import PagedTokenToKVPoolAllocator
from sglang.srt.mem_cache.allocator.swa import SWATokenToKVPoolAllocator
from sglang.srt.mem_cache.static_kv_storage import kv_storage_of
from sglang.srt.mem_cache.swa_memory_pool import SWAKVPool
from sglang.srt.runtime_context import get_disagg, get_parallel
from sglang.srt.sampling.sampling_params import SamplingParams
from transformers import LlamaConfig

from engines.servers import free_port

TOKENS, SLOTS = 512, 8
HEADS, HEAD_SIZE, WINDOW = 2, 16, 21
DTYPE = torch.bfloat16
FIRST_TOKEN, FIRST_LOGPROB = 77, -0.25
LATE_CYCLES = 300_000_000

# A gated delta net: the widths of its convolution's query, key and value, its rows, and the heads of its state.
CONV_WIDTHS, CONV_ROWS, STATE_HEADS = [16, 16, 32], 3, 4


def wait_for(condition):
    deadline = time.monotonic() + 30
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def values(prompt, *where, shape):
    generator = torch.Generator().manual_seed(hash((*prompt, *where)) % 2**31)
    return torch.randn(shape, generator=generator).to(DTYPE)


def write(cells):
    for tensor, index, right in cells:
        tensor[index] = right


@dataclass
class Shape:
    """`layers` has a letter for each: Full attention, sliding Window, Latent (MLA), Delta net or Mamba2."""

    layers: str = "FFFF"
    tp: int = 1
    pp: int = 1
    dp: int = 1
    page: int = 1
    device: str = "cpu"
    neox: bool = True
    rope_theta: float = 10000.0

    def numbers(self, letters):
        return [number for number, letter in enumerate(self.layers) if letter in letters]


class Pipeline:
    """In place of the stages' process group. The first stage is made first."""

    def broadcast_object(self, value, src):
        return vars(self).setdefault("value", value)


class Rank:
    def __init__(self, shape, mode, group, stage, index, bootstrap_port, pipeline):
        self.shape, self.index = shape, index
        self.held = range(*get_pp_indices(len(shape.layers), stage, shape.pp))
        self.table, self.pool, self.allocator = self._pools()
        self.buffers = utils.MetadataBuffers(SLOTS, 16, torch.float32, 16)
        self._free_pages = (1 + torch.randperm(TOKENS // shape.page)).tolist()
        self._rows = iter(range(1, SLOTS))

        config = LlamaConfig(rope_parameters={"rope_type": "default", "rope_theta": shape.rope_theta})
        config.rope_is_neox_style = shape.neox
        model = SimpleNamespace(
            **dict.fromkeys(["quantization", "revision", "full_attention_layer_ids", "swa_attention_layer_ids"]),
            **{"hf_config": config, "hf_text_config": config, "dtype": DTYPE, "model_path": "/no/weights"},
            **{"num_hidden_layers": len(shape.layers), "vocab_size": 1000, "get_total_num_kv_heads": lambda: HEADS},
        )
        config.full_attention_layer_ids = shape.numbers("F")
        self.scheduler = scheduler = prefill.SchedulerDisaggregationPrefillMixin()
        backend = utils.TransferBackend("kvferry")
        common = {"req_to_token_pool": self.table, "token_to_kv_pool_allocator": self.allocator}
        common |= {"transfer_backend": backend, "enable_staging": False}
        vars(scheduler).update(
            common,
            model_config=model,
            tp_worker=SimpleNamespace(model_runner=SimpleNamespace(kv_cache_dtype_str="auto", lora_manager=None)),
            tree_cache=SimpleNamespace(supports_prefix_sharing=lambda: False),
            disaggregation_mode=prefill.DisaggregationMode(mode),
            disagg_metadata_buffers=self.buffers,
            **{"server_args": None, "rust_server": None, "enable_hisparse": False},
        )
        self.queue = object.__new__(prefill.PrefillBootstrapQueue if mode == "prefill" else decode.DecodePreallocQueue)
        vars(self.queue).update(
            common,
            scheduler=scheduler,
            token_to_kv_pool=self.pool,
            metadata_buffers=self.buffers,
            is_mla_backend=utils.is_mla_backend(self.pool),
            req_to_metadata_buffer_idx_allocator=utils.ReqToMetadataIdxAllocator(SLOTS),
            queue=IndexedReqList(ListKind.PD_PREALLOC, abort=None, req_of=lambda entry: entry.req),
            transfer_queue=SimpleNamespace(enable_staging=False),
            **{"tp_rank": index, "pp_rank": stage, "bootstrap_port": bootstrap_port, "_defer_publish": False},
            **dict.fromkeys(["draft_token_to_kv_pool", "draft_kv_ring", "corrector_context", "host_pool"]),
            **dict.fromkeys(["published_destinations", "_num_published_destinations", "prefix_destinations"], 0),
            **{"prefix_destination_tokens": 0, "corrector_on_wire": False},
        )
        scheduler.disagg_prefill_bootstrap_queue = self.queue
        place = {"attn_tp_size": shape.tp, "attn_tp_rank": index, "pp_size": shape.pp, "pp_rank": stage}
        place |= {"attn_dp_size": shape.dp, "attn_dp_rank": group, "dp_rank": group, "pp_group": pipeline}
        with (
            mock.patch.dict(get_parallel()._overrides, place),
            get_disagg().override(disaggregation_bootstrap_port=bootstrap_port),
        ):
            self.manager = self.queue.kv_manager = self.queue._init_kv_manager()

    def _pools(self):
        shape = self.shape
        table = memory_pool.ReqToTokenPool(SLOTS, TOKENS, shape.device, False)
        sizes = {"size": TOKENS, "page_size": shape.page, "dtype": DTYPE, "device": shape.device}
        heads = {"head_num": max(1, HEADS // shape.tp), "head_dim": HEAD_SIZE}
        stage = {"layer_num": len(self.held), "start_layer": self.held.start, "enable_memory_saver": False}
        full = {"full_attention_layer_ids": shape.numbers("F")}
        if "W" in shape.layers:
            pool = SWAKVPool(**sizes, **heads, **full, size_swa=TOKENS, swa_attention_layer_ids=shape.numbers("W"))
            allocator = SWATokenToKVPoolAllocator(**sizes, size_swa=TOKENS, kvcache=pool, need_sort=False)
            kv_storage_of(table, allocator).bind_window_retention(WINDOW, None)
            pages = torch.cat([torch.zeros(1, dtype=torch.long), 1 + torch.randperm(TOKENS // shape.page)])
            mapping = (pages[:, None] * shape.page + torch.arange(shape.page)).flatten()
            allocator.full_to_swa_index_mapping[: len(mapping)] = mapping.to(shape.device)
            return table, pool, allocator
        if recurrent := shape.numbers("DM"):
            state = Mamba2StateShape.create(
                **{"tp_world_size": shape.tp, "intermediate_size": CONV_WIDTHS[2], "conv_kernel": CONV_ROWS + 1},
                **{"n_groups": 2, "num_heads": STATE_HEADS, "head_dim": 8, "state_size": 8},
                conv_shard_groups=CONV_WIDTHS if "D" in shape.layers else None,
            )
            table = memory_pool.HybridReqToTokenPool(
                **{"size": SLOTS, "mamba_size": SLOTS, "mamba_spec_state_size": SLOTS, "row_width": TOKENS},
                **{"device": shape.device, "enable_memory_saver": False, "enable_mamba_extra_buffer": False},
                cache_params=Mamba2CacheParams(shape=state, layers=recurrent),
                mamba_layer_ids=recurrent,
            )
            pool = memory_pool.HybridLinearKVPool(**sizes, **heads, **full, mamba_pool=table.mamba_pool)
        elif "L" in shape.layers:
            pool = memory_pool.MLATokenToKVPool(**sizes, **stage, kv_lora_rank=HEAD_SIZE - 4, qk_rope_head_dim=4)
        else:
            pool = memory_pool.MHATokenToKVPool(**sizes, **heads, **stage)
        allocator = PagedTokenToKVPoolAllocator(**sizes, kvcache=pool, need_sort=False)
        if recurrent:
            allocator.state = table.state
        return table, pool, allocator

    def request(self, prompt, room, bootstrap_port, *, custom_params=None, **options):
        sampling = SamplingParams(max_new_tokens=8, custom_params=custom_params)
        address = {"bootstrap_host": "127.0.0.1", "bootstrap_port": bootstrap_port, "bootstrap_room": room}
        req = Req(f"request-{room}", "", array("q", prompt), sampling, **address, **options)
        row = req.kv.req_pool_idx = next(self._rows)
        page = self.shape.page
        pages = torch.tensor([self._free_pages.pop() for _ in range(-(-len(prompt) // page))])
        slots = (pages[:, None] * page + torch.arange(page)).flatten()
        self.table.req_to_token[row, : len(slots)] = slots.to(self.table.req_to_token)
        if self.shape.numbers("DM"):
            self.table.req_index_to_mamba_index_mapping[row] = SLOTS - row if self.shape.page > 1 else row
        return req

    def cells(self, req, begin, end):
        """The tensor, index and right values of each part that attention reads after the tokens from begin to end."""
        prompt, tp = list(req.origin_input_ids), self.shape.tp
        for number in self.held:
            letter = self.shape.layers[number]
            if letter in "DM":
                yield from self._state_cells(req, number) if end == len(prompt) else ()
                continue
            first = max(begin, len(prompt) - WINDOW) if letter == "W" else begin
            slots = self.table.req_to_token[req.kv.req_pool_idx, first:end].long()
            slots = self.allocator.full_to_swa_index_mapping[slots] if letter == "W" else slots
            tensors = [self.pool.get_key_buffer(number)] if letter == "L" else self.pool.get_kv_buffer(number)
            head = 0 if letter == "L" else self.index * HEADS // tp
            for part, tensor in enumerate(tensors):
                whole = values(prompt, number, part, shape=(len(prompt), HEADS, HEAD_SIZE))
                yield tensor, slots, whole[first:end, head : head + tensor.shape[1]].to(tensor)

    def _state_cells(self, req, number):
        prompt, tp = list(req.origin_input_ids), self.shape.tp
        cache, layer = self.table.mamba_pool.mamba_cache, self.shape.numbers("DM").index(number)
        slot = int(self.table.req_index_to_mamba_index_mapping[req.kv.req_pool_idx])
        runs = values(prompt, number, 0, shape=(sum(CONV_WIDTHS), CONV_ROWS)).split(CONV_WIDTHS)
        yield cache.conv[0][layer], slot, torch.cat([run.chunk(tp)[self.index] for run in runs]).to(cache.conv[0])
        state = values(prompt, number, 1, shape=(STATE_HEADS, 8, 8))
        yield cache.temporal[layer], slot, state.chunk(tp)[self.index].to(cache.temporal)


class Node:
    def __init__(self, shape, mode, **options):
        self.port = free_port()
        self._bootstrap = None
        self.groups = []
        if mode == "prefill":
            server = utils.get_kv_class(utils.TransferBackend("kvferry"), utils.KVClassType.BOOTSTRAP_SERVER)
            self._bootstrap = server("127.0.0.1", self.port)
        places = [(stage, index) for stage in range(shape.pp) for index in range(shape.tp)]
        with mock.patch.dict(os.environ, KVFERRY_SGLANG_OPTIONS=json.dumps({"staging_bytes": "8MiB", **options})):
            for group in range(shape.dp):
                pipelines = [Pipeline() for _ in range(shape.tp)]
                self.groups.append([Rank(shape, mode, group, *at, self.port, pipelines[at[1]]) for at in places])

    def close(self):
        if self._bootstrap:
            self._bootstrap.close()
        for ranks in self.groups:
            for rank in ranks:
                rank.manager.close()


class Request:
    """On all the ranks of one group."""

    def poll(self):
        return min(end.poll() for end in self.ends)

    def reach(self, state):
        wait_for(lambda: self.poll() in (state, KVPoll.Failed))
        assert self.poll() == state, self.failure()

    def failure(self):
        wait_for(lambda: self.poll() == KVPoll.Failed)
        reasons = []
        for end in self.ends:
            try:
                end.failure_exception()
            except Exception as error:
                reasons.append(str(error))
        return "\n".join(reasons)

    def abort(self):
        for end in self.ends:
            end.abort()


class Prefill(Request):
    def __init__(self, node, prompt, room, group=0, **options):
        self.ranks = node.groups[group]
        self.reqs = [rank.request(prompt, room, node.port, return_logprob=True, **options) for rank in self.ranks]
        for rank, req in zip(self.ranks, self.reqs, strict=True):
            rank.queue.create_sender(req, HEADS)
        self.ends = [req.disagg_kv_sender for req in self.reqs]
        self._computed = 0
        self._queued = []  # Keeps their memory from being reused.

    def compute(self, end, stream=None):
        """With a CUDA stream, the forward pass is still queued there when its chunk is sent."""
        if self._computed == 0:
            self.reach(KVPoll.WaitingForInput)
        for rank, req in zip(self.ranks, self.reqs, strict=True):
            if req.pending_bootstrap:
                rank.queue.finalize_bootstrap(req)
            cells = list(rank.cells(req, self._computed, end))
            if stream:
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    torch.cuda._sleep(LATE_CYCLES)
                    write(cells)
                req.disagg_kv_sender._next_send_wait_event = stream.record_event()
                self._queued += cells
            else:
                write(cells)
            req.extend_end = end
            if end == len(req.origin_input_ids):
                req.output_ids.append(FIRST_TOKEN)
                req.logprob.output_token_logprobs_val = [FIRST_LOGPROB]
            rank.scheduler.send_kv(req)
        self._computed = end


class Decode(Request):
    def __init__(self, node, prompt, room, bootstrap_port, group=0, **options):
        self.ranks = node.groups[group]
        self.entries = []
        for rank in self.ranks:
            req = rank.request(prompt, room, bootstrap_port, **options)
            self.entries.append(rank.queue._create_receiver_and_enqueue(req))
            rank.queue._init_receiver(self.entries[-1], rank.queue._resolve_prefill_dp_rank(req))
        self.ends = [entry.kv_receiver for entry in self.entries]

    def allocate(self, cached=0, ranks=slice(None)):
        self.reach(KVPoll.WaitingForInput)
        for rank, entry in zip(self.ranks[ranks], self.entries[ranks], strict=True):
            lengths = {"prefix_len": cached, "total_prefix_len": cached, "fill_len": len(entry.req.origin_input_ids)}
            rank.queue._publish_destination(entry, dst_kv_indices=None, **lengths)

    def holds(self, begin, end):
        pairs = zip(self.ranks, self.entries, strict=True)
        cells = (cell for rank, entry in pairs for cell in rank.cells(entry.req, begin, end))
        return all(torch.equal(tensor[index], right) for tensor, index, right in cells)

    def is_untouched(self, end):
        pairs = zip(self.ranks, self.entries, strict=True)
        return not any(
            tensor[index].any() for rank, entry in pairs for tensor, index, _ in rank.cells(entry.req, 0, end)
        )

    def first_tokens(self):
        """Each rank's token, log-probability and room."""
        rows = (rank.buffers.get_buf(e.metadata_buffer_index) for rank, e in zip(self.ranks, self.entries, strict=True))
        return {(row[0][0].item(), row[2][0].item(), row[-1][0].item()) for row in rows}
