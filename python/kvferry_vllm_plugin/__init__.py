"""Keeps a secret that was put in --kv-transfer-config out of vLLM's log.

The connector refuses such a secret, but vLLM logs its arguments before it loads any connector. It loads this plug-in
sooner, in every process, which is why it is not part of the kvferry package and imports nothing of it.
"""

import copy
import logging
from typing import Any


def register() -> None:
    make_record = logging.getLogRecordFactory()

    def make_safe_record(*arguments: Any, **options: Any) -> logging.LogRecord:
        record = make_record(*arguments, **options)
        if isinstance(record.args, dict) and record.args.get("kv_transfer_config") is not None:
            config = copy.copy(record.args["kv_transfer_config"])
            if hasattr(config, "kv_connector_extra_config"):
                config.kv_connector_extra_config = _without_secrets(config.kv_connector_extra_config)
            record.args = {**record.args, "kv_transfer_config": _without_secrets(config)}
        return record

    logging.setLogRecordFactory(make_safe_record)


def _without_secrets(value: object) -> object:
    if isinstance(value, dict):
        return {key: "***" if str(key).startswith("secret") else _without_secrets(item) for key, item in value.items()}
    return [_without_secrets(item) for item in value] if isinstance(value, list) else value
