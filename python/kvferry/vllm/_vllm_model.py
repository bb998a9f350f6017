"""Reads from vLLM which weights and adapters it has loaded, and notices when they change."""

import functools
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, Protocol

from kvferry._model_spec import type_name
from kvferry._serving.identity import Adapter, Checkpoint
from kvferry.vllm._vllm import Request, VllmConfig, require_names, required_imports

with required_imports():
    from vllm.config import ModelConfig

    from kvferry._serving.model_folder import model_folder


def read_checkpoint(config: VllmConfig, *, drafter: bool = False) -> Checkpoint:
    model, load = config.model_config, config.load_config
    settings = {}
    if drafter:
        speculative = config.speculative_config
        model, load = speculative.draft_model_config, speculative.draft_load_config or load
        settings["method"] = str(speculative.method)
    settings["compute type"] = type_name(model.dtype)
    settings["weights quantisation in the engine"] = model.quantization or "none"
    settings["sliding window"] = str(model.get_sliding_window())
    rope = getattr(model.hf_text_config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # vLLM picks one of the two tables for all requests, by --max-model-len.
        text_config = model.hf_text_config
        short = rope.get("original_max_position_embeddings") or text_config.original_max_position_embeddings
        settings["longrope table (by --max-model-len)"] = "long" if model.max_model_len > short else "short"
    commit = getattr(model.revision, "resolved", model.revision)
    return Checkpoint(
        kind=model.hf_config.model_type,
        source=(model.model_weights or model.model) + (f"@{commit}" if commit else ""),
        folder=None if model.model_weights else _folder(model, commit, load.download_dir),
        config=model.hf_config.to_dict(),
        dummy=load.load_format == "dummy",
        settings=settings,
    )


def _folder(model: ModelConfig, commit: str | None, cache: str | None) -> Path | None:
    """Where the weights are, which vLLM has loaded by now."""
    names = ("model.safetensors.index.json", "model.safetensors", "consolidated.safetensors", "config.json")
    return model_folder(model.model, (*names, "params.json"), commit, cache)


def adapter_folder(adapter: Adapter) -> Path:
    from vllm.lora.utils import get_adapter_absolute_path

    return Path(get_adapter_absolute_path(adapter.path))


class ModelObserver(Protocol):
    def weights_changed(self) -> None: ...
    def weights_named(self, version: str) -> None: ...
    def adapter_loaded(self, adapter: Adapter) -> None: ...


# Each with its engine's CacheConfig, which copies of the VllmConfig share. vLLM renews its instance id during start-up.
_observers: list[tuple[object, ModelObserver]] = []


def observe_model(config: VllmConfig, observer: ModelObserver) -> None:
    """vLLM has no hook for changes to a running model, but each passes through its engine core."""
    from vllm.v1.engine.core import EngineCore

    def called(observer: ModelObserver, method: object, *_: object, **__: object) -> None:
        # Trainers add methods of their own to the workers, such as update_weights_from_ipc.
        name = method if isinstance(method, str) else getattr(method, "__name__", "")
        if re.search("(update|load|reset|sync)_.*weight|^(start|finish)_.*weight_update", name):
            observer.weights_changed()

    hooks: dict[str, Callable[..., None]] = {
        "collective_rpc": called,
        "set_weight_version": lambda observer, weight_version: observer.weights_named(weight_version),
        "add_lora": lambda observer, lora_request: observer.adapter_loaded(_adapter(lora_request)),
    }
    require_names({EngineCore: " ".join(hooks)})
    if not _observers:
        for name, hook in hooks.items():
            setattr(EngineCore, name, _observed(getattr(EngineCore, name), hook))
    _observers.append((config.cache_config, observer))


def _observed(method: Callable[..., Any], hook: Callable[..., None]) -> Callable[..., Any]:
    @functools.wraps(method)
    def observed(core: Any, *arguments: Any, **options: Any) -> Any:
        try:
            return method(core, *arguments, **options)
        finally:
            # Even a call that fails may have changed some ranks. If its engine is not known, every observer hears.
            own = [observer for config, observer in _observers if config is core.vllm_config.cache_config]
            for observer in own or [observer for _, observer in _observers]:
                hook(observer, *arguments, **options)

    return observed


def adapter_of(request: Request) -> Adapter | None:
    return _adapter(request.lora_request) if request.lora_request else None


def _adapter(lora: Any) -> Adapter:
    return Adapter(lora.lora_int_id, lora.lora_name, lora.lora_path)
