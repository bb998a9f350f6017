"""A vLLM connector. Name it in --kv-transfer-config:

{"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm", "kv_role": "kv_producer"}
"""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvferry.vllm._connector import KvferryConnector

    NixlConnector = KvferryConnector
    """The same connector, for Dynamo, which picks its hand-over protocol by this name."""

__all__ = ["KvferryConnector", "NixlConnector"]


def __getattr__(name: str) -> object:
    # Only the connector needs vLLM. The SGLang back end shares the hand-over, the identity and the fault log.
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from kvferry.vllm._connector import KvferryConnector

    return KvferryConnector
