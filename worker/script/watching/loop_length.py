"""How many steps a script's loop will take, read from the `for` statements around its present step."""

from __future__ import annotations

import ast
import functools
import linecache
import math
import operator
import sysconfig
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from types import FrameType
from typing import Any

_SAME_LENGTH = {"enumerate", "tqdm", "track", "iter", "reversed"}  # as their first argument
_HARMLESS = {"range", "len", "int", "min", "max", "round", "ceil", "batches", "DataLoader", "split", "chunk"}
_PARSING = threading.Lock()  # Python 3.11 fails when two threads parse at once, as loops in one process would


@dataclass(frozen=True)
class Length:
    steps: float | None
    epoch_steps: int | None = None
    is_divided: bool = False  # by run.batches()


def loop_length(
    frame: FrameType | None, backward_passes: float, is_whole_script: bool = True, shared_steps: int = 0
) -> Length:
    """`backward_passes` are those of one step, which count as so many turns where the step stands under an `if`.

    Unless it `is_whole_script`, loops around the `join` block do not count. `shared_steps` are those of a pass of
    `run.batches`, for one whose arguments cannot be worked out again.
    """
    lengths, is_divided, turns = list[int | None](), False, 1.0
    while frame:
        if steps := _of_a_framework(frame):
            return Length(steps, is_divided=True)
        for node in reversed(list(_around(frame))):
            if isinstance(node, ast.If) and not lengths:
                turns = max(1.0, backward_passes)
            elif isinstance(node, ast.While):
                lengths.append(None)
            elif isinstance(node, ast.For):
                passes = list(_passes(node.iter, frame))
                is_divided |= any(type(each).__name__ == "Batches" for each in passes)
                is_shared = any(isinstance(e, ast.Call) and _name_of(e) == "batches" for e in ast.walk(node.iter))
                lengths.append(min(filter(None, map(_length_hint, passes)), default=shared_steps * is_shared or None))
            elif isinstance(node, ast.With) and (steps := _told_to_join(node, frame)):
                return Length(steps)
            elif isinstance(node, ast.With) and not is_whole_script and any(_joins(node)):
                return _length_of(lengths, turns, is_divided)
        frame = frame.f_back
    return _length_of(lengths, turns, is_divided)


def _length_of(lengths: list[int | None], turns: float, is_divided: bool) -> Length:
    known = [length for length in lengths if length]
    epoch_steps = round(lengths[0] / turns) if lengths and lengths[0] else None
    return Length(math.prod(known) / turns if known and known == lengths else None, epoch_steps, is_divided)


def _of_a_framework(frame: FrameType) -> float | None:
    own = frame.f_locals.get("self")
    library = next((kind.__module__ for kind in type(own).__mro__ if kind.__name__ == "Trainer"), "")
    if library.startswith("transformers"):
        return float(own.state.max_steps)  # type: ignore[union-attr]
    if "lightning" in library and 0 < (steps := own.estimated_stepping_batches) < math.inf:  # type: ignore[union-attr]
        return float(steps)
    return None


def _around(frame: FrameType) -> Iterator[ast.AST]:
    """The statements of the user's own function that hold the frame's line, the outermost first."""
    name, line = frame.f_code.co_filename, frame.f_lineno
    libraries = (Path(sysconfig.get_path(kind)) for kind in ("stdlib", "purelib"))
    if any(map(Path(name).is_relative_to, libraries)) or frame.f_globals.get("__name__", "").startswith("gradwire."):
        return
    try:
        with _PARSING:
            tree = _parsed("".join(linecache.getlines(name)))
    except (SyntaxError, ValueError):  # a notebook's cell, or a file that has been edited since
        return
    holding = [
        node for node in ast.walk(tree) if isinstance(node, ast.stmt) and node.lineno <= line <= (node.end_lineno or 0)
    ]
    start = max((place for place, node in enumerate(holding) if isinstance(node, ast.FunctionDef)), default=0)
    yield from holding[start:]


@functools.lru_cache(maxsize=8)
def _parsed(source: str) -> ast.Module:
    return ast.parse(source)


def _passes(node: ast.expr, frame: FrameType) -> Iterator[Any]:
    """What a `for` goes through. It ends with the shortest."""
    if isinstance(node, ast.Call) and (name := _name_of(node)) in (*_SAME_LENGTH, "zip"):
        for argument in node.args if name == "zip" else node.args[:1]:
            yield from _passes(argument, frame)
    elif isinstance(node, ast.Call) and _name_of(node) == "trange":
        yield _value_of(ast.Call(ast.Name("range", ast.Load()), node.args, []), frame)
    else:
        yield _value_of(node, frame)


def _joins(node: ast.With) -> Iterator[ast.Call]:
    calls = (item.context_expr for item in node.items if isinstance(item.context_expr, ast.Call))
    return (call for call in calls if _name_of(call) == "join")


def _told_to_join(node: ast.With, frame: FrameType) -> Any:
    told = (word.value for call in _joins(node) for word in call.keywords if word.arg == "steps")
    return next((_value_of(value, frame) for value in told), None)


def _value_of(node: ast.expr, frame: FrameType) -> Any:
    """None where working it out again might have an effect, or fails."""
    if any(isinstance(part, ast.Call) and _name_of(part) not in _HARMLESS for part in ast.walk(node)):
        return None
    try:
        return eval(ast.unparse(node), {**frame.f_globals, **frame.f_locals})
    except Exception:
        return None


def _length_hint(passed: Any) -> int:
    try:
        return operator.length_hint(passed)
    except Exception:  # whatever the script's own __len__ raises
        return 0


def _name_of(call: ast.Call) -> str:
    return ast.unparse(call.func).rpartition(".")[2]
