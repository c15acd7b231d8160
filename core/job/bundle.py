"""The files that a worker with no copy of the job is sent."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from gradwire.core.errors import UsageError
from gradwire.core.job.source import JobSource
from gradwire.core.project.credentials import has_secret_name, holds_secret
from gradwire.core.project.folder import Choice, Tree, relative
from gradwire.core.project.modules import find_imports
from gradwire.core.project.reach import worker_code
from gradwire.core.project.sought import find_sought
from gradwire.core.project.withheld import Withheld, spellings
from gradwire.core.text import format_bytes

MAX_BUNDLE_BYTES = 32 * 10**6
MAX_BUNDLE_FILES = 2000
_BAD_PART = re.compile(
    r'^\.|[\\:*?"<>|\x00-\x1f\ud800-\udfff]|[. ]$|^$|^__pycache__$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE
)
_UNASKED = "--ship sends it"


@dataclass
class Bundle:
    job: str
    files: dict[str, bytes] = field(default_factory=dict)  # by relative path
    packages: set[str] = field(default_factory=set)
    kept: dict[str, str] = field(default_factory=dict)  # what a worker's code names and is not sent, and why
    withheld: bytes = b""  # all that is not sent, for the worker's lookout
    obstacle: str = ""  # why nothing can be sent
    # Only for the owner's own workers: where each file lies, and under "." the server's working folder.
    originals: dict[str, str] = field(default_factory=dict)
    if_agreed: Bundle | None = None  # with the files that go only once the owner has seen their names
    for_owner: Bundle | None = None

    def describe(self) -> str:
        sent = f"{_listing(list(self.files))} ({format_bytes(sum(map(len, self.files.values())))})"
        kept = _listing([f"{name} ({why})" for name, why in self.kept.items()])
        return self.obstacle or (f"{sent}; not {kept}" if kept else sent)


def is_safe_path(name: str) -> bool:
    """Whether it stays inside its folder, and is no dot-file, on every system."""
    return len(name) <= 200 and not any(_BAD_PART.search(part) for part in name.split("/"))


def make_bundle(source: JobSource, ship: Sequence[str], no_ship: Sequence[str]) -> Bundle:
    """What goes to others unasked. After the job has built its model, so that the files which it opened are known."""
    packer = _Packer(source, ship, no_ship)
    bundle = packer.pack(packer.needed, with_sought=False)
    bundle.if_agreed = packer.pack(packer.needed, with_sought=True)
    bundle.for_owner = own = packer.pack(packer.modules, with_sought=True, is_for_owner=True)
    if not no_ship:
        own.originals = {".": str(Path.cwd())} | {name: str(packer.paths[name]) for name in own.files}
    return bundle


class _Packer:
    def __init__(self, source: JobSource, ship: Sequence[str], no_ship: Sequence[str]) -> None:
        assert source.path
        job, self._folder = source.path, source.path.parent
        imports = find_imports(job, source.reads.modules_in(self._folder))
        self._job, self._packages = job.name, imports.packages
        local = imports.local.values()
        self.modules = {self._name(path): path for path in (job, *local) if path.is_relative_to(self._folder)}
        for name, path in imports.local.items():  # wherever it lies here, it is found beside the job there
            self.modules[name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")] = path
        code = worker_code(job, imports.local, source.reads.modules)
        self.needed = {name: path for name, path in self.modules.items() if path in code}
        self._choice = Choice(self._folder, ship, no_ship, self.modules)
        sought = find_sought(self._folder, code, source.reads.files)
        self._searches = {self._name(pattern) for pattern in sought.searches}
        self._sought = {self._name(path): path for path in sorted(sought.files - {job, *local})}
        self.paths = self._sought | self._choice.shipped | self.modules
        self._tree = Tree.of(self._folder)
        self._known = {*map(self._name, self._tree.files), *self.paths}
        self._content = functools.cache(self._read)  # once, so that what is sent is what was judged
        self._holds_secret = functools.cache(lambda name: holds_secret(name, self._content(name)))

    def pack(self, code: dict[str, Path], with_sought: bool, is_for_owner: bool = False) -> Bundle:
        bundle = Bundle(self._job, packages=self._packages)
        asked = sorted(code | self._choice.shipped)
        bundle.kept = {name: "--no-ship" for name in asked if self._choice.bars(name, self.paths[name])}
        wanted = [name for name in asked if name not in bundle.kept]
        size = sum(map(self._size, wanted))
        if size > MAX_BUNDLE_BYTES or len(wanted) > MAX_BUNDLE_FILES:
            limit = f"{MAX_BUNDLE_FILES} files and {format_bytes(MAX_BUNDLE_BYTES)}"
            bundle.obstacle = f"the job's {len(wanted)} files take {format_bytes(size)}, and at most {limit} are sent"
            return bundle
        for name in wanted:
            self._add(bundle, name, self._objection(name, is_trusted=is_for_owner and name in code))
        for name in sorted(self._sought.keys() - asked, key=lambda name: (self._size(name), name)):
            size += self._size(name)
            is_past_limit = size > MAX_BUNDLE_BYTES or len(bundle.files) >= MAX_BUNDLE_FILES
            objection = "past the limit" if is_past_limit else self._objection(name)
            self._add(bundle, name, objection or ("" if with_sought else _UNASKED))
        if self._job in bundle.kept:
            bundle.obstacle = f"{self._job} itself is not sent ({bundle.kept[self._job]})"
        bundle.withheld = self._all_but(bundle).encode()
        return bundle

    def _add(self, bundle: Bundle, name: str, objection: str) -> None:
        if objection:
            bundle.kept[name] = objection
        else:
            bundle.files[name] = self._content(name)

    def _objection(self, name: str, is_trusted: bool = False) -> str:
        path = self.paths[name]
        if self._choice.bars(name, path):
            return "--no-ship"
        if name not in self.modules and not path.is_relative_to(self._folder):
            return "outside the job's folder"
        if not is_safe_path(name):
            return "a dot-file, or a name that some systems lack"
        if is_trusted or name in self._choice.named:
            return ""
        target = path.resolve().name  # a link is judged by what it leads to as well
        is_secret_by_name = name != self._job and (target[0] == "." or any(map(has_secret_name, (name, target))))
        is_secret = is_secret_by_name or self._holds_secret(name)
        return "it looks like a secret; only --ship with its full name sends it" if is_secret else ""

    def _all_but(self, bundle: Bundle) -> Withheld:
        withheld, here = Withheld(), Path.cwd()
        unsent = sorted(self._known - bundle.files.keys())
        withheld.add_files(unsent)
        for folder in (*self._tree.unread, *self._tree.apart):
            withheld.add_folder(self._name(folder))
        for path in self._sought.values():  # also if sent: the code may ask for it where it lies on this machine
            withheld.add_names(spellings(path, here))
        for pattern in self._searches:
            withheld.foresee(pattern, unsent)
        return withheld

    def _name(self, path: Path) -> str:
        return relative(path, self._folder)

    def _size(self, name: str) -> int:
        return self.paths[name].stat().st_size

    def _read(self, name: str) -> bytes:
        try:
            return self.paths[name].read_bytes()
        except OSError as error:
            raise UsageError(f"cannot read {name}, for workers with no copy: {error}; see --no-ship") from None


def _listing(names: list[str], most: int = 30) -> str:
    return ", ".join(names[:most]) + (f" and {len(names) - most} more" if len(names) > most else "")
