"""What a Python file is, and what it lacks to join a run. It is only read, since to load a script is to train it."""

from __future__ import annotations

import ast
import contextlib
import itertools
from pathlib import Path

from gradwire.core.errors import UsageError
from gradwire.core.project.modules import find_imports

_MOST_FILES = 200
_WAYS_IN = {"join", "TrainerCallback", "LightningCallback", "*"}
_LOOP = """Put this line around the training loop, and let it hand out the loader's batches:
  with gradwire.join(model, optimizer{}) as run:
      for batch in run.batches(loader):"""
_CALLBACK = "Give its Trainer this argument:\n  callbacks=[gradwire.{}Callback()]"


def is_script(path: Path) -> bool:
    """A job file names `job` at its top."""
    for statement in _parsed(path).body:
        is_scope = isinstance(statement, ast.FunctionDef | ast.ClassDef)
        for node in [statement] if is_scope else ast.walk(statement):
            stored = node.id if isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store) else None
            if (stored or getattr(node, "asname", None) or getattr(node, "name", None)) == "job":
                return False
    return True


def joins_a_run(path: Path) -> bool:
    """Itself, or through a module of the user's own."""
    for each in (path, *find_imports(path.resolve()).local.values()):
        with contextlib.suppress(UsageError):
            nodes = list(ast.walk(_parsed(each)))
            aliases = (alias for node in nodes if isinstance(node, ast.Import) for alias in node.names)
            ours = {alias.asname or alias.name for alias in aliases if alias.name == "gradwire"}
            used = {
                node.attr for node in nodes if isinstance(node, ast.Attribute) and getattr(node.value, "id", "") in ours
            }
            used |= {
                a.name
                for node in nodes
                if isinstance(node, ast.ImportFrom) and node.module == "gradwire"
                for a in node.names
            }
            if used & _WAYS_IN:
                return True
    return False


def advice_for(path: Path) -> str:
    """The line to add."""
    words = _words(path)
    if any(word.endswith("Trainer") for word in words) and words & {"lightning", "pytorch_lightning"}:
        line = _CALLBACK.format("Lightning")
    elif any(word.endswith("Trainer") for word in words) and words & {"transformers", "trl"}:
        line = _CALLBACK.format("Trainer")
    else:
        line = _LOOP.format(", scheduler=scheduler" if any("sched" in word.lower() for word in words) else "")
    return f"Add `import gradwire`. {line}"


def scripts_in(folder: Path) -> list[Path]:
    """Those that seem to train. The ones that already join a run come first."""
    found = []
    for path in sorted(itertools.islice(folder.glob("*.py"), _MOST_FILES)):
        with contextlib.suppress(UsageError):
            words = _words(path)
            found += (
                [path]
                if is_script(path) and ("backward" in words or any(word.endswith("Trainer") for word in words))
                else []
            )
    return sorted(found, key=lambda path: "gradwire" not in _words(path))


def _words(path: Path) -> set[str]:
    """Its names, attributes and imported modules."""
    fields = (
        getattr(node, field, None) for node in ast.walk(_parsed(path)) for field in ("id", "attr", "module", "name")
    )
    return {part for text in fields if isinstance(text, str) for part in text.split(".")}


def _parsed(path: Path) -> ast.Module:
    try:
        return ast.parse(path.read_bytes(), str(path))
    except (OSError, SyntaxError, ValueError, RecursionError) as error:
        raise UsageError(f"cannot read {path}: {error}") from None
