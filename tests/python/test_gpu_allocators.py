"""Which of PyTorch's CUDA allocators the direct path can map, and what it says of the others."""

import contextlib

import pytest

from support import Remote

torch = pytest.importorskip("torch")
if not torch.cuda.is_available():
    pytest.skip("there is no GPU", allow_module_level=True)

EXPANDABLE = {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:True"}
ALLOCATORS = {
    "receiver": EXPANDABLE,
    "default": {"PYTORCH_CUDA_ALLOC_CONF": "expandable_segments:False"},
    "expandable": EXPANDABLE,
    "without-handles": {**EXPANDABLE, "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC": "0"},
}


@pytest.fixture(scope="module")
def sides():
    with contextlib.ExitStack() as stack:
        yield {
            name: stack.enter_context(Remote("tensor_nodes", "TensorSide", **variables))
            for name, variables in ALLOCATORS.items()
        }


def move(sides, allocator, **options):
    sender, receiver = sides[allocator], sides["receiver"]
    assert sender.call("open", 1, options) == (allocator != "default")
    receiver.call("open", 2, options)
    moved = receiver.call("fetch", sender.call("offer"), 1)
    for side in (receiver, sender):
        side.call("close")
    assert moved["intact"]
    return moved


@pytest.mark.parametrize("allocator", ["default", "expandable"])
def test_gpu_tensors_take_the_direct_path_with_a_socket_folder(sides, allocator, tmp_path):
    moved = move(sides, allocator, socket_dir=str(tmp_path))
    assert moved["path"] == "direct", moved["why"]
    assert not list(tmp_path.iterdir())


def test_gpu_expandable_segments_without_a_socket_folder_are_told_of_it(sides):
    moved = move(sides, "expandable")
    assert moved["path"] != "direct"
    assert "--socket-dir" in moved["why"]


def test_gpu_expandable_segments_without_handles_are_told_of_the_variable(sides, tmp_path):
    moved = move(sides, "without-handles", socket_dir=str(tmp_path))
    assert moved["path"] != "direct"
    assert "TORCH_CUDA_EXPANDABLE_SEGMENTS_IPC=1" in moved["why"]
