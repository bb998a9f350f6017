"""Adds "kvferry" to SGLang's --disaggregation-transfer-backend.

SGLang loads every installed plug-in in every process. So this one is not part of the kvferry package, and imports
nothing of it until the back end is chosen.
"""

from collections.abc import Callable
from typing import Any

NAME = "kvferry"


def register() -> None:
    from sglang.srt.arg_groups.choices import add_disagg_transfer_backend_choices
    from sglang.srt.disaggregation.utils import TransferBackend
    from sglang.srt.plugins.hook_registry import HookRegistry, HookType

    add_disagg_transfer_backend_choices([NAME])
    TransferBackend._missing_ = classmethod(_add_member)
    HookRegistry.register("sglang.srt.disaggregation.utils.get_kv_class", _find_class, HookType.AROUND)


def _add_member(backends: Any, value: object) -> object:
    """SGLang's enumeration of back ends is closed, and asks this for a value that it lacks."""
    if value != NAME:
        return None
    from kvferry.sglang import install

    install()
    member = object.__new__(backends)
    member._name_, member._value_ = NAME.upper(), NAME
    backends._value2member_map_[NAME] = member
    return member


def _find_class(built_in: Callable[[Any, Any], object], transfer_backend: Any, class_type: Any) -> object:
    if transfer_backend.value != NAME:
        return built_in(transfer_backend, class_type)
    from kvferry.sglang import CLASSES

    return CLASSES.get(class_type.value) or built_in(transfer_backend, class_type)
