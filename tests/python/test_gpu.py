"""PyTorch CUDA tensors and a randomly initialised Llama. Nothing here downloads anything."""

import contextlib

import pytest

import kvferry
from kvferry import errors
from support import Remote, prompt_of

torch = pytest.importorskip("torch")
pytest.importorskip("transformers")
if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

from gpu_nodes import DEVICE  # noqa: E402
from model_nodes import BLOCK_SIZE, reshard, spec_of  # noqa: E402

PATHS = ["direct", "tcp", "ucx", "ucx-tcp", "nccl"]
PROMPT = prompt_of(150)


@pytest.fixture(scope="module")
def processes():
    """They start together, since importing takes longer than all the tests."""
    with contextlib.ExitStack() as stack:
        sides = {}
        for name in ("context", "generation", "expandable-context", "expandable-generation"):
            allocator = f"expandable_segments:{name.startswith('expandable')}"
            # NCCL takes two ranks on one GPU only if it believes them to be on different hosts.
            variables = {"NCCL_HOSTID": name, "NCCL_SOCKET_IFNAME": "lo", "PYTORCH_CUDA_ALLOC_CONF": allocator}
            sides[name] = stack.enter_context(Remote("gpu_nodes", "GpuSide", **variables))
            sides[name].begin("open", "llama", DEVICE, "auto")
        for side in sides.values():
            side.end()
        yield sides


def opened(processes, prefix, *call):
    sides = processes[f"{prefix}context"], processes[f"{prefix}generation"]
    for side in sides:
        side.begin(*call)
    for side in sides:
        side.end()
    return sides


@pytest.mark.parametrize(("prefix", "path"), [*(("", path) for path in PATHS), ("expandable-", "direct")])
def test_gpu_decoding_agrees_with_one_process(processes, prefix, path):
    context, generation = opened(processes, prefix, "open", "llama", DEVICE, path)
    head, tail = PROMPT[: 4 * BLOCK_SIZE], PROMPT[4 * BLOCK_SIZE :]
    result, moved = generation.call("generate", context.call("offer", head), head)
    assert result == generation.call("reference", head)
    assert (moved["path"], moved["skipped"]) == (path, 0)

    result, moved = generation.call("generate", context.call("stream", PROMPT), PROMPT)
    assert result == generation.call("reference", head, tail)
    assert moved["skipped"] == kvferry.size_of(spec_of("llama", DEVICE)).bytes_for(len(head))


@pytest.mark.parametrize("path", ["tcp", "ucx"])
def test_gpu_compression_changes_no_bit_and_no_token(processes, path):
    context, generation = opened(processes, "", "open", "llama", DEVICE, path, "on")
    result, _ = generation.call("generate", context.call("offer", PROMPT), PROMPT)
    assert result == generation.call("reference", PROMPT)
    assert generation.call("shrinkage") > 1.2


@pytest.mark.parametrize("path", PATHS)
def test_gpu_tensors_move_in_stream_order(processes, path):
    context, generation = opened(processes, "", "open_tensors", "llama", path)
    result, moved = generation.call("generate_tensors", context.call("offer_tensors", PROMPT), PROMPT)
    assert result == generation.call("reference", PROMPT)
    assert moved["path"] == path


@pytest.mark.parametrize(("path", "taken"), [("auto", "ucx"), ("nccl", "nccl")])
def test_gpu_expandable_segments_take_the_staged_path(processes, path, taken):
    context, generation = opened(processes, "expandable-", "open_tensors", "llama", path)
    assert context.call("uses_expandable_segments")
    result, moved = generation.call("generate_tensors", context.call("offer_tensors", PROMPT), PROMPT)
    assert result == generation.call("reference", PROMPT)
    assert moved["path"] == taken
    assert moved["why"] or path != "auto"


@pytest.mark.parametrize(("path", "spoil"), [("direct", False), ("ucx", False), ("direct", True)])
def test_gpu_resharding_hop(processes, path, spoil):
    context, generation = opened(processes, "", "open", "llama", DEVICE, path)
    offers = reshard(spec_of("llama", DEVICE), context.call("stream", PROMPT), "tp=2,pp=2", path, DEVICE, spoil)
    result, _ = generation.call("generate", str(kvferry.Ticket.merge([offer.ticket for offer in offers])), PROMPT)
    assert (result == generation.call("reference", PROMPT)) != spoil


def test_gpu_pool_is_a_cuda_tensor_without_a_copy():
    manager = kvferry.KvCacheManager(kvferry.CacheSpec.attention(1, 2, 16, "fp8"), memory=DEVICE, blocks=[4])
    typed, raw = (torch.from_dlpack(manager.layout.tensors(raw=raw)[0][0]) for raw in (False, True))
    assert (typed.device, typed.dtype, typed.data_ptr()) == (torch.device(DEVICE), torch.float8_e4m3fn, raw.data_ptr())


def test_gpu_and_host_tensors_cannot_mix():
    tensors = [torch.zeros(4, 2, 8, 16, device=device) for device in (DEVICE, "cpu")]
    with pytest.raises(errors.InvalidArgumentError, match="is on host, but the first is on cuda:0"):
        kvferry.Layout(kvferry.CacheSpec.attention(1, 2, 16, "fp32"), tensors)
