"""The part of a job's code that a worker can come to run, found by reading it.

A function counts once code that counts has named it. What is handed to `Job` for the server alone does not count. A
miss here is not silent: the worker then looks for a module that was not sent, which is an error.
"""

from __future__ import annotations

import ast
import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.core.project.modules import imported_in

_FOR_THE_SERVER = ("train", "val", "collate", "sampler", "evaluate", "export", "callbacks")
_MAKERS_OF_JOBS = ("Job", "job", "replace", "dict")
_NEVER_IN_A_WORKER = ("__name__ == '__main__'", "TYPE_CHECKING", "typing.TYPE_CHECKING")
_JOB = ""  # the job file's name among the modules
_MODULES, _OBJECTS = "any module", "any object"  # scopes of a name, besides each module's own
_Function = ast.FunctionDef | ast.AsyncFunctionDef


@dataclass
class Reached:
    """Of one file."""

    texts: set[str] = field(default_factory=set)  # its string constants
    words: set[str] = field(default_factory=set)  # the names and attributes that it uses


def worker_code(
    job: Path, local: Mapping[str, Path], loaded: Iterable[str], is_script: bool = False
) -> dict[Path, Reached]:
    """`local` has all of the user's own modules, and `loaded` those that were seen to load with the model."""
    reader = _Reader({**local, _JOB: job}, is_script)
    for name in (_JOB, *loaded):
        reader.enter(name)
    reader.use(_JOB, "job")
    return reader.finish()


class _Reader:
    def __init__(self, paths: Mapping[str, Path], is_script: bool) -> None:
        self._paths, self._is_script = paths, is_script
        self._reached: dict[str, Reached] = {}
        self._waiting: list[tuple[str, ast.AST, frozenset[str]]] = []  # a module, code, and the variables around it
        self._used: set[tuple[str, str]] = set()  # a scope and a name
        self._seen: set[ast.AST] = set()
        self._unused: dict[tuple[str, str], list[tuple[str, ast.AST, frozenset[str]]]] = defaultdict(list)
        self._imported: dict[str, dict[str, str]] = {}  # in each module, the original of each name that it imports

    def enter(self, module: str) -> None:
        if module in self._paths and module not in self._reached:
            self._reached[module] = Reached()
            with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
                tree = ast.parse(self._paths[module].read_bytes())
                aliases = [node for node in ast.walk(tree) if isinstance(node, ast.alias)]
                self._imported[module] = {each.asname or each.name.partition(".")[0]: each.name for each in aliases}
                self._waiting.append((module, tree, frozenset()))
        if "." in module:
            self.enter(module.rpartition(".")[0])

    def use(self, scope: str, name: str) -> None:
        self._used.add((scope, name))
        self._waiting += self._unused.pop((scope, name), [])

    def finish(self) -> dict[Path, Reached]:
        while self._waiting:
            module, node, variables = self._waiting.pop()
            if node not in self._seen:
                self._seen.add(node)
                self._waiting += [(module, part, variables) for part in self._read(module, node, variables)]
        return {self._paths[module]: reached for module, reached in self._reached.items()}

    def _read(self, module: str, node: ast.AST, variables: frozenset[str]) -> Iterable[ast.AST]:
        """The parts of it that run with it."""
        reached, imported = self._reached[module], self._imported[module]
        package = module if self._paths[module].name == "__init__.py" else module.rpartition(".")[0]
        for other in imported_in(node, package):
            self.enter(other)
        match node:
            case ast.FunctionDef() | ast.AsyncFunctionDef():
                self._put_off(module, node, variables, [] if node.decorator_list else _ways_to_name(module, node.name))
                return [*node.decorator_list, node.args]
            case ast.ClassDef():
                return list(self._read_class(module, node, variables))
            case ast.Name(id=name, ctx=ast.Load()) if name not in variables:
                reached.words |= {name, imported.get(name, name)}
                self.use(module, name)
                if name in imported or "*" in imported:
                    self.use(_MODULES, imported.get(name, name))
            case ast.Attribute(value=owner, attr=name):
                reached.words.add(name)
                self.use(_OBJECTS, name)
                if ast.unparse(owner).partition(".")[0] in imported.keys() - variables:
                    self.use(_MODULES, name)
            case ast.Constant(value=str(text)):
                reached.texts.add(text)
            case ast.Expr(value=ast.Constant()):  # a docstring
                return []
            case ast.If() if ast.unparse(node.test) in _NEVER_IN_A_WORKER and not (self._is_script and module == _JOB):
                return node.orelse
            case ast.Call():
                callee = getattr(node.func, "attr", None) or getattr(node.func, "id", None)
                skipped = _FOR_THE_SERVER if callee in _MAKERS_OF_JOBS and not self._is_script else ()
                return [node.func, *node.args, *(keyword for keyword in node.keywords if keyword.arg not in skipped)]
        return ast.iter_child_nodes(node)

    def _read_class(self, module: str, node: ast.ClassDef, variables: frozenset[str]) -> Iterator[ast.AST]:
        """A model's class is often named in a config, and its base calls methods that nothing here names."""
        methods = [part for part in node.body if isinstance(part, _Function)]
        is_model = any(method.name == "forward" for method in methods)
        for method in methods:
            comes_with_class = node.bases or method.name.startswith("__")
            names = _ways_to_name(module, node.name) if comes_with_class else [(_OBJECTS, method.name)]
            self._put_off(module, method, variables, [] if is_model else names)
        yield from (*node.bases, *node.decorator_list, *(part for part in node.body if part not in methods))

    def _put_off(self, module: str, function: _Function, around: frozenset[str], names: list[tuple[str, str]]) -> None:
        """Its body is read once one of these names is used, or at once if there are none."""
        own = {node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)}
        body = [(module, statement, around | own) for statement in function.body]
        if not names or self._used.intersection(names):
            self._waiting.extend(body)
            return
        for name in names:
            self._unused[name] += body


def _ways_to_name(module: str, name: str) -> list[tuple[str, str]]:
    return [(module, name)] if module == _JOB else [(module, name), (_MODULES, name)]  # nothing imports the job file
