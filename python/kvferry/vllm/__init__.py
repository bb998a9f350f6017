"""A vLLM connector. Name it in --kv-transfer-config:

{"kv_connector": "KvferryConnector", "kv_connector_module_path": "kvferry.vllm", "kv_role": "kv_producer"}
"""

from kvferry.vllm._connector import KvferryConnector

__all__ = ["KvferryConnector", "NixlConnector"]

NixlConnector = KvferryConnector
"""The same connector, for Dynamo, which picks its hand-over protocol by this name."""
