"""A vLLM platform plug-in: the CPU platform, with the kernels that cpu_kernels.py built and without Triton."""

import os
from typing import Any
from unittest import mock

import torch
from vllm.platforms.cpu import CpuPlatform


class Platform(CpuPlatform):
    @classmethod
    def import_kernels(cls) -> None:
        torch.ops.load_library(os.environ["KVFERRY_VLLM_CPU_KERNELS"])

    @classmethod
    def uses_standalone_cpu_model_runner(cls) -> bool:
        return True

    @classmethod
    def check_and_update_config(cls, vllm_config: Any) -> None:
        # On x86 vLLM demands triton-cpu, which PyPI lacks and the standalone runner never calls.
        with mock.patch("vllm.triton_utils.HAS_TRITON", True):
            super().check_and_update_config(vllm_config)
