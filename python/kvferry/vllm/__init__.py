"""A vLLM connector. Name it in --kv-transfer-config:

{"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm", "kv_role": "kv_producer"}
"""

from kvferry.vllm._version import require_supported_vllm

# First, since another release may fail on the imports themselves.
require_supported_vllm()

from kvferry.vllm._connector import KvferryConnector  # noqa: E402

__all__ = ["KvferryConnector"]
