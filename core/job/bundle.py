"""The files that a worker with no copy of the job is sent."""

from __future__ import annotations

import functools
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path, PurePosixPath

from gradwire.core.errors import UsageError
from gradwire.core.job.source import JobSource
from gradwire.core.project.credentials import has_secret_name, holds_secret
from gradwire.core.project.data_files import DataFile, data_files, data_places
from gradwire.core.project.folder import Choice, Tree, relative, with_home
from gradwire.core.project.modules import find_imports
from gradwire.core.project.reach import worker_code
from gradwire.core.project.reads import Reads
from gradwire.core.project.sought import find_sought
from gradwire.core.project.withheld import Withheld, spellings
from gradwire.core.text import command_line, format_bytes

MAX_BUNDLE_BYTES = 32 * 10**6
MAX_BUNDLE_FILES = 2000
_BAD_PART = re.compile(
    r'^\.|[\\:*?"<>|\x00-\x1f\ud800-\udfff]|[. ]$|^$|^__pycache__$|^(con|prn|aux|nul|com\d|lpt\d)(\.|$)', re.IGNORECASE
)
_UNASKED = "--ship sends it"
_SECRET_OPTION = re.compile(r"--?((hf|hub|api|auth|access|wandb)[_-])?(token|key|secret|password)(=|$)", re.IGNORECASE)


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
    arguments: list[str] | None = None  # of a script, with the paths that it has on another machine
    data: list[DataFile] = field(default_factory=list)

    def describe(self) -> str:
        sent = f"{_listing(list(self.files))} ({format_bytes(sum(map(len, self.files.values())))})"
        sent += f", the arguments {command_line(self.arguments)}" if self.arguments else ""
        sent += f", and {self.describe_data()}" if self.data else ""
        kept = _listing([f"{name} ({why})" for name, why in self.kept.items()])
        return self.obstacle or (f"{sent}; not {kept}" if kept else sent)

    def describe_data(self) -> str:
        size = sum({file.digest: file.size for file in self.data}.values())
        return f"the data {_listing([file.name for file in self.data], most=5)} ({format_bytes(size)})"


def is_safe_path(name: str) -> bool:
    """Whether it stays inside its folder, and is no dot-file, on every system."""
    return len(name) <= 200 and not any(_BAD_PART.search(part) for part in name.split("/"))


def make_bundle(source: JobSource, ship: Sequence[str], no_ship: Sequence[str]) -> Bundle:
    """What goes to others unasked. After the job has built its model, so that the files which it opened are known."""
    assert source.path
    packer = _Packer(source.path, source.reads, ship, no_ship)
    bundle = packer.pack(packer.needed, with_sought=False)
    bundle.if_agreed = packer.pack(packer.needed, with_sought=True)
    bundle.for_owner = own = packer.pack(packer.modules, with_sought=True, is_for_owner=True)
    if not no_ship:
        own.originals = {".": str(Path.cwd())} | {name: str(packer.paths[name]) for name in own.files}
    return bundle


def make_script_bundle(
    script: Sequence[str], ship: Sequence[str], no_ship: Sequence[str], data: Sequence[str]
) -> Bundle:
    """By reading the script and its arguments. Nothing of it runs."""
    path, arguments = Path(script[0]).resolve(), list(script[1:])
    places = data_places(data, path.parent)
    packer = _Packer(path, Reads(), ship, no_ship, [word.partition("=")[2] or word for word in arguments], places)
    files = data_files(places, lambda name, file: is_safe_path(name) and not packer.bars(name, file))
    if data and not files:
        raise UsageError("--data names no file that may be sent: dot-files, secrets and --no-ship are left out")
    moved = [_as_on_another_machine(word, path.parent, places) for word in arguments]
    is_secret = any(map(_SECRET_OPTION.match, moved)) or holds_secret(
        "arguments", "\n".join(moved).encode(errors="replace")
    )
    bundle, agreed = (packer.pack(packer.needed, with_sought) for with_sought in (False, True))
    for each in (bundle, agreed):
        each.arguments, each.data = moved, files
        each.obstacle = (
            each.obstacle or "the script's arguments seem to hold a secret; pass that in its environment" * is_secret
        )
    bundle.if_agreed = bundle.for_owner = agreed
    return bundle


def _as_on_another_machine(word: str, folder: Path, places: dict[str, Path]) -> str:
    """There the script runs in its own folder."""
    option, value = word.split("=", 1) if "=" in word else ("", word)
    path = Path(os.path.normpath(Path.cwd() / with_home(value)))
    if not value or not os.path.exists(path):  # noqa: PTH110 - Path's raises for a text that is too long
        return word
    for name, place in (*places.items(), (".", folder)):
        if path.is_relative_to(place):
            return f"{option}{'=' * bool(option)}{PurePosixPath(name, relative(path, place))}"
    return word


class _Packer:
    def __init__(
        self,
        job: Path,
        reads: Reads,
        ship: Sequence[str],
        no_ship: Sequence[str],
        arguments: Sequence[str] | None = None,
        data: Mapping[str, Path] | None = None,
    ) -> None:
        """With `arguments` it is a script. Its `data` travels by itself."""
        self._folder, self._data = job.parent, data or {}
        imports = find_imports(job, reads.modules_in(self._folder))
        self._job, self._packages = job.name, imports.packages
        local = imports.local.values()
        self.modules = {self._name(path): path for path in (job, *local) if path.is_relative_to(self._folder)}
        for name, path in imports.local.items():  # wherever it lies here, it is found beside the job there
            self.modules[name.replace(".", "/") + ("/__init__.py" if path.name == "__init__.py" else ".py")] = path
        code = worker_code(job, imports.local, reads.modules, is_script=arguments is not None)
        code[job].texts.update(arguments or ())
        self.needed = {name: path for name, path in self.modules.items() if path in code}
        self._choice = Choice(self._folder, ship, no_ship, self.modules)
        sought = find_sought(self._folder, code, reads.files)
        self._searches = {self._name(pattern) for pattern in sought.searches}
        self._sought = {
            self._name(path): path for path in sorted(sought.files - {job, *local}) if not self._is_data(path)
        }
        self.paths = self._sought | self._choice.shipped | self.modules
        self._tree = Tree.of(self._folder)
        self._known = {*(self._name(path) for path in self._tree.files if not self._is_data(path)), *self.paths}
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

    def bars(self, name: str, path: Path) -> bool:
        return self._choice.bars(name, path)

    def _is_data(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._data.values()))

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
        for folder in (each for each in (*self._tree.unread, *self._tree.apart) if not self._is_data(each)):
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
