"""Finds the files of a model that an engine has loaded."""

from collections.abc import Iterable
from pathlib import Path

import huggingface_hub


def model_folder(source: str, names: Iterable[str], revision: str | None, cache: str | None) -> Path | None:
    """`source` if it is a folder, or else where the Hub's cache has the first of that repository's files `names`."""
    if Path(source).is_dir():
        return Path(source)
    for name in names:
        try:
            found = huggingface_hub.try_to_load_from_cache(source, name, cache_dir=cache, revision=revision)
        except ValueError:  # It is not a repository's name.
            return None
        if isinstance(found, str):
            return Path(found).parent
    return None
