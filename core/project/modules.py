"""The modules that a job imports: the user's own, which every machine must have alike, and installed packages."""

from __future__ import annotations

import ast
import contextlib
import hashlib
import importlib.util
import site
import sys
import sysconfig
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from pathlib import Path

_INSTALLED = (*map(sysconfig.get_path, ("stdlib", "purelib", "platlib")), site.getusersitepackages())
_MAX_MODULES = 2000


@dataclass
class Imports:
    local: dict[str, Path] = field(default_factory=dict)  # by the module's name
    packages: set[str] = field(default_factory=set)  # top-level names, without Python's own


def text_digest(source: bytes) -> str:
    """Line endings are no difference."""
    try:
        return hashlib.sha256(importlib.util.decode_source(source).rstrip().encode()).hexdigest()
    except (SyntaxError, UnicodeError):
        return hashlib.sha256(source).hexdigest()


def find_imports(job: Path, also: Iterable[str] = ()) -> Imports:
    """By reading the code, so that imports inside functions count. `also` names modules that were seen to load."""
    found, seen, waiting = Imports(), set[str](), [*_imported_by(job, ""), *also]
    while waiting and len(found.local) < _MAX_MODULES:
        name = waiting.pop()
        top, parent = name.partition(".")[0], name.rpartition(".")[0]
        if name in seen or top in sys.stdlib_module_names or top in ("gradwire", "__main__", ""):
            continue
        seen.add(name)
        waiting.append(parent)
        if (path := locate(name, job.parent)) and path != job:
            found.local[name] = path
            waiting += _imported_by(path, name if path.name == "__init__.py" else parent)
        elif _root_of(top, job.parent) is None:
            found.packages.add(top)
    return found


def locate(name: str, folder: Path) -> Path | None:
    """The source file of a module of the user's own, without running it."""
    parts = name.split(".")
    root = _root_of(parts[0], folder) if all(part.isidentifier() for part in parts) else None
    return root and _source_file(root.joinpath(*parts))


def imported_in(node: ast.AST, package: str) -> Iterator[str]:
    """The modules that a statement may import."""
    match node:
        case ast.Import():
            yield from (alias.name for alias in node.names)
        case ast.ImportFrom():
            with contextlib.suppress(ImportError):
                module = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
                yield from (module, *(f"{module}.{alias.name}" for alias in node.names))
        case ast.Call(
            func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
            args=[ast.Constant(value=str(name)), *_],
        ):
            yield name


def is_installed(path: Path) -> bool:
    return "site-packages" in path.parts or "dist-packages" in path.parts or any(map(path.is_relative_to, _INSTALLED))


def _source_file(stem: Path) -> Path | None:
    return next((path for path in (stem / "__init__.py", stem.with_name(f"{stem.name}.py")) if path.is_file()), None)


def _root_of(top: str, folder: Path) -> Path | None:
    """The folder from which a top-level name is imported, unless that is an installed package."""
    if _source_file(folder / top):
        return folder
    with contextlib.suppress(ImportError, ValueError):
        if spec := importlib.util.find_spec(top):
            places = [Path(place) for place in spec.submodule_search_locations or [spec.origin or ""] if place]
            return next((place.parent for place in places if place.is_absolute() and not is_installed(place)), None)
    return None


def _imported_by(path: Path, package: str) -> Iterator[str]:
    with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
        for node in ast.walk(ast.parse(path.read_bytes())):
            yield from imported_in(node, package)
