"""What tells one model's cache from another's."""

import hashlib
import json
import logging
import os
import zipfile
from collections.abc import Iterator, Mapping
from pathlib import Path

from kvferry import _core
from kvferry.errors import InvalidArgumentError

_log = logging.getLogger("kvferry")

# The first pattern that matches is the checkpoint.
_TORCH_FILES = ("pytorch_model*.bin", "consolidated*.pth", "adapter_model.bin", "model*.pt")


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
    identity = _core.identify(None if folder is None else os.fsencode(folder), config)
    if folder is not None and not any(name == "weights" or name.startswith("weights (") for name in identity):
        identity.update(_torch_weights(Path(folder)))
    return identity


def _torch_weights(folder: Path) -> dict[str, str]:
    """For files from torch.save: zip archives, whose directories already hold a checksum of each tensor's storage."""
    files = next((found for pattern in _TORCH_FILES if (found := list(folder.glob(pattern)))), [])
    try:
        for index in folder.glob("pytorch_model.bin.index.json") if files else ():
            files = [folder / name for name in set(json.loads(index.read_bytes())["weight_map"].values())]
        # A set, since tied tensors are stored once within a file, and twice if they fall into two.
        storages = sorted({storage for file in files for storage in _storages(file)})
    except (OSError, ValueError, LookupError, TypeError, AttributeError, zipfile.BadZipFile) as error:
        _log.warning("the weights in %r cannot be identified: %r", str(folder), error)
        return {}
    # torch.save can be told to leave the checksums at 0.
    if not any(checksum for _, checksum in storages):
        return {}
    digest = hashlib.sha256(json.dumps(storages).encode()).hexdigest()
    return {"weights (pytorch)": f"{digest[:32]} ({len(storages)} storages)"}


def _storages(file: Path) -> Iterator[tuple[int, int]]:
    if not file.is_file():
        raise FileNotFoundError(f"{file.name} is missing")
    with zipfile.ZipFile(file) as archive:
        for entry in archive.infolist():
            if entry.filename.split("/")[-2:-1] == ["data"]:
                yield entry.file_size, entry.CRC
