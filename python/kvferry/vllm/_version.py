"""The connector depends on how vLLM lays out and frees blocks, which changes between releases."""

from importlib import metadata

from kvferry.errors import UnsupportedError

_SUPPORTED = "0.35"


def require_supported_vllm() -> None:
    try:
        installed = metadata.version("vllm")
    except metadata.PackageNotFoundError:
        raise UnsupportedError(f"vLLM is not installed: run pip install 'vllm=={_SUPPORTED}.*'") from None
    if not installed.startswith(f"{_SUPPORTED}."):
        raise UnsupportedError(f"this kvferry works with vLLM {_SUPPORTED}.x, but {installed} is installed")
