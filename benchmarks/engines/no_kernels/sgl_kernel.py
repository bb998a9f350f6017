"""Takes the place of SGLang's kernel package, whose build on PyPI needs a GPU.

On a CPU without AMX, SGLang imports kernels that it never calls. Any name can be imported from here, and a call raises.
"""

import sys
from collections.abc import Sequence
from importlib.machinery import ModuleSpec
from types import ModuleType

__path__: list[str] = []


class _Absent:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> "_Absent":
        return __getattr__(name)

    def __call__(self, *arguments: object, **options: object) -> None:
        raise NotImplementedError(f"SGLang called {self._name}, a kernel that is not built for this CPU")


def __getattr__(name: str) -> _Absent:
    if name.startswith("__"):
        raise AttributeError(name)
    return _Absent(name)


class _Submodules:
    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        return ModuleSpec(name, self, is_package=True) if name.startswith(f"{__name__}.") else None  # type: ignore[arg-type]

    def create_module(self, spec: ModuleSpec) -> None:
        return None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = __getattr__


sys.meta_path.append(_Submodules())
