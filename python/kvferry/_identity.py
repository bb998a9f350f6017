"""What tells one model's cache from another's."""

import json
import os
from collections.abc import Mapping

from kvferry import _core
from kvferry.errors import InvalidArgumentError


def model_identity(
    folder: str | os.PathLike[str] | None = None, *, config: str | Mapping[str, object] | None = None
) -> dict[str, str]:
    """Entries for CacheSpec's `identity`: a sample of the weights, and the settings that change the cache's values.

    `folder` holds a model or a PEFT adapter. `config` is the config in effect after overrides, as JSON text or a
    mapping, and replaces the folder's. What cannot be known is left out; weights that cannot be read are logged.
    """
    if config is not None and not isinstance(config, str):
        if not isinstance(config, Mapping):
            raise InvalidArgumentError(f"config must be JSON text or a mapping, not a {type(config).__name__}")
        config = json.dumps(dict(config), default=str, skipkeys=True)
    return _core.identify(None if folder is None else os.fsencode(folder), config)
