"""Loads the extension. On being loaded UCX would take SIGHUP for itself, which an import must not do to a program."""

import importlib
import os

_VARIABLE = "UCX_DEBUG_SIGNO"

if _VARIABLE not in os.environ:
    os.environ[_VARIABLE] = "0"
    try:
        importlib.import_module("kvferry._core")
    finally:
        del os.environ[_VARIABLE]
