"""Finding and loading a job file."""

from __future__ import annotations

import hashlib
import importlib.machinery
import importlib.util
import sys
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from gradwire.core.errors import UsageError
from gradwire.core.job.arguments import typed_arguments
from gradwire.core.job.definition import Job
from gradwire.core.job.lookout import Lookout
from gradwire.core.job.user_code import user_code
from gradwire.core.project.modules import find_imports, locate, text_digest
from gradwire.core.project.reads import Reads
from gradwire.core.text import suggestion

BUILT_IN = ("text", "fashion")
_JOBS_FOLDER = Path(__file__).resolve().parents[2] / "jobs"


@dataclass(frozen=True)
class JobSource:
    """A job as the user named it: a file, a built-in name or an object in hand."""

    name: str
    definition: Any
    path: Path | None = None
    digest: str = ""
    modules: dict[str, str] = field(default_factory=dict)  # the user's own: a digest of each, as it was loaded
    reads: Reads = field(default_factory=Reads)
    lookout: Lookout | None = None  # if the files were sent from elsewhere
    script: tuple[str, ...] = ()  # with no job: the path and arguments of the one that is launched

    @property
    def has_job(self) -> bool:
        """With none, the model and the loop are the workers' own."""
        return self.definition is not None

    @property
    def argument(self) -> str:
        """How to name this job on a command line."""
        if self.path is None:
            return "JOB" if self.has_job else ""
        return self.name if self.path.parent == _JOBS_FOLDER else str(self.path)

    def build(self, args: Mapping[str, str]) -> Job:
        job = self._built(args)
        return self.lookout.guarding(job) if self.lookout else job

    def _built(self, args: Mapping[str, str]) -> Job:
        if isinstance(self.definition, Job):
            if args:
                raise UsageError(f"{self.name} takes no --arg: make `job` a function with those keywords")
            return self.definition
        keywords = typed_arguments(self.name, self.definition, args)
        with user_code("job()"), self.reads.recording():
            job = self.definition(**keywords)
        if not isinstance(job, Job):
            raise UsageError(f"job() in {self.name} returned a {type(job).__name__}, not a gradwire.Job")
        return job

    def differing_module(self, digests: Mapping[str, str]) -> Path | None:
        """One that this machine lacks is no difference: it may be for the data, and otherwise its import fails."""
        for name, digest in sorted(digests.items()) if self.path else ():
            path = self.path and locate(name, self.path.parent)
            if path and (self.modules.get(name) or text_digest(path.read_bytes())) != digest:
                return path
        return None

    def reloaded(self) -> JobSource:
        """From the files as they are now."""
        assert self.path
        if self.modules != module_digests(self.path, self.reads):
            self.unload()
        return open_job(self.path)

    def unload(self) -> None:
        for name in self.modules:
            sys.modules.pop(name, None)
        importlib.invalidate_caches()


def script_source(words: Sequence[str]) -> JobSource:
    path = Path(words[0]).expanduser()
    if not path.is_file():
        raise UsageError(f"no script {words[0]!r}")
    return JobSource(path.stem, None, script=(str(path), *words[1:]))


def module_digests(job: Path, reads: Reads) -> dict[str, str]:
    local = find_imports(job, reads.modules_in(job.parent)).local
    return {name: text_digest(path.read_bytes()) for name, path in local.items()}


def built_in_path(name: str) -> Path:
    return _JOBS_FOLDER / f"{name}.py"


def find_job(job: str | PathLike[str]) -> Path:
    if job in BUILT_IN:
        return built_in_path(str(job))
    path = Path(job).expanduser()
    if not path.is_file():
        raise UsageError(
            f"no job file {str(job)!r}{suggestion(str(job), BUILT_IN)}; the built-in jobs are {', '.join(BUILT_IN)}"
        )
    return path.resolve()


def open_job(job: Job | str | PathLike[str] | None) -> JobSource:
    if job is None:
        return JobSource("scripts", None)
    if isinstance(job, Job):
        return JobSource("job", job)
    if not isinstance(job, str | PathLike):
        raise UsageError(f"a job is a gradwire.Job, a path or a built-in name, not a {type(job).__name__}")
    path = find_job(job)
    reads, lookout = Reads(), Lookout.start(path.parent)
    with user_code(f"loading {path.name}"), reads.recording():
        source = path.read_bytes()
        module = _execute(path, source)
    if lookout:
        lookout.check()
    definition = getattr(module, "job", None)
    if not (isinstance(definition, Job) or callable(definition)):
        raise UsageError(f"{path} must define `job`: a gradwire.Job, or a function that returns one")
    return JobSource(path.stem, definition, path, text_digest(source), module_digests(path, reads), reads, lookout)


def _execute(path: Path, source: bytes) -> ModuleType:
    name = "_gradwire_job_" + hashlib.sha256(bytes(path)).hexdigest()[:12]
    module = importlib.util.module_from_spec(importlib.machinery.ModuleSpec(name, None))
    module.__file__ = str(path)
    sys.modules[name] = module
    if path.parent != _JOBS_FOLDER and str(path.parent) not in sys.path:
        sys.path.insert(0, str(path.parent))  # a job imports its neighbours as a script would
    exec(compile(source, str(path), "exec", dont_inherit=True), module.__dict__)
    return module
