"""Released names that have moved, served from today's code. Nothing else in nanomill uses them.

An import hook serves them. A root file may load before the hook, so it ends with `compat.keep_old_names(globals())`.
"""

import sys
from collections.abc import Callable
from functools import wraps
from importlib import import_module
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from inspect import getattr_static
from types import FunctionType, ModuleType
from typing import Any

from harness.compat.moved import METHODS, MODULES

PREFIX = __name__.removesuffix("harness.compat")  # "nanomill." when installed


def finder_of_names(old: str) -> Callable[[str], Any]:
    """A module's `__getattr__`: it looks through the modules that hold that module's old names now."""

    def find(name: str) -> Any:
        for home in [] if name.startswith("__") else MODULES.get(old, "").split():
            if name in (names := vars(import_module(PREFIX + home))):
                return names[name]
        raise AttributeError(f"module {old!r} has no attribute {name!r}")

    return find


class OldMethod:
    """Stands on a class for a function in this package, which is imported only when somebody asks for it."""

    def __init__(self, home: str, name: str) -> None:
        self.home, self.name = home, name

    def __get__(self, instance: object, owner: type) -> Any:
        return getattr(import_module(PREFIX + self.home), self.name).__get__(instance, owner)


def keep_old_names(namespace: dict[str, Any]) -> None:
    module = namespace["__name__"].removeprefix(PREFIX)
    namespace["__getattr__"] = finder_of_names(module)
    for (owner, home), names in METHODS.get(module, {}).items():
        for name in names.split() if owner in namespace else []:
            if name not in vars(namespace[owner]):
                setattr(namespace[owner], name, OldMethod(home, name))
    if module == "model" and "Transformer" in namespace:
        namespace["Transformer"].__init__ = honouring_starts(namespace["Transformer"].__init__)


def honouring_starts(init: Callable[..., None]) -> Callable[..., None]:
    """A module written for the first release gives its parameters their values in a method, `starts`."""

    @wraps(init)
    def wrapped(model: Any, *args: Any, **options: Any) -> None:
        init(model, *args, **options)
        for module in model.modules():
            if isinstance(getattr_static(module, "starts", None), FunctionType):
                for name, value in module.starts().items():
                    module.get_parameter(name).data[...] = value

    return wrapped


class OldModules(MetaPathFinder, Loader):
    """Adds its old names to a module as it loads, or makes the module if it is gone."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        old = name.removeprefix(PREFIX)
        if not (name.startswith(PREFIX) and "." in old and (old in MODULES or old in METHODS)):
            return None
        specs = (finder.find_spec(name, path) for finder in sys.meta_path if finder is not self)
        spec: Any = next(filter(None, specs), None)
        if not spec:
            return ModuleSpec(name, self)
        execute = spec.loader.exec_module

        def execute_then_add(module: ModuleType) -> None:
            execute(module)
            self.exec_module(module)

        spec.loader.exec_module = execute_then_add
        return spec

    def exec_module(self, module: ModuleType) -> None:
        keep_old_names(vars(module))


sys.meta_path.insert(0, OldModules())
