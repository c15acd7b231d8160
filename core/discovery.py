"""Finding what the files of a folder define, so that a new codec, algorithm or finding is one file and no more."""

import importlib
import inspect
import pkgutil
from types import ModuleType
from typing import Any


def modules_in(package: ModuleType) -> list[ModuleType]:
    """In the order of their names."""
    found = pkgutil.iter_modules(package.__path__, f"{package.__name__}.")
    return [importlib.import_module(each.name) for each in found]


def subclasses_in(package: ModuleType, base: type) -> list[Any]:
    """Those that are not abstract."""
    defined = (
        kind
        for module in modules_in(package)
        for _, kind in inspect.getmembers(module, inspect.isclass)
        if kind.__module__ == module.__name__
    )
    return [kind for kind in defined if issubclass(kind, base) and not inspect.isabstract(kind)]
