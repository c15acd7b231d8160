"""What the owner has and did not send, in a form that a worker can ask about and cannot list.

Each fact is a short digest of a path as the worker's code would write it.
"""

from __future__ import annotations

import fnmatch
import glob
import hashlib
from collections.abc import Collection, Iterable, Iterator
from pathlib import Path, PurePosixPath

import msgspec

from gradwire.core.errors import GradwireError
from gradwire.core.project.folder import relative, with_home

FORMAT = 1
FILE_NAME = ".withheld"  # beside the job. No server can send a dot-file


class Withheld(msgspec.Struct):
    format: int = FORMAT
    facts: set[str] = set()
    searches: dict[str, str] = {}  # those foreseen: one file that each would miss, or "" if it finds all

    @classmethod
    def decode(cls, stored: bytes) -> Withheld:
        try:
            withheld = msgspec.json.decode(stored, type=cls)
        except msgspec.DecodeError as error:
            raise GradwireError(f"cannot read the list of the job's files that were not sent: {error}") from None
        if withheld.format != FORMAT:
            raise GradwireError(f"the list of unsent files has format {withheld.format}; this gradwire reads {FORMAT}")
        return withheld

    def encode(self) -> bytes:
        return msgspec.json.encode(self, order="deterministic")

    # The owner's side

    def add_names(self, names: Iterable[str]) -> None:
        """Files that count when they are asked for by name."""
        self.facts.update(map(_digest, names))

    def add_files(self, names: Collection[str]) -> None:
        """Files that a search would find too."""
        self.add_names(names)
        paths = (PurePosixPath(name) for name in names if _is_inside(name) and not _is_hidden(name))
        for parent, suffix in {(path.parent, path.suffix) for path in paths}:
            self.add_names([str(parent / f"*{suffix}")])
            for folder in (parent, *parent.parents):
                self.add_names(str(folder / kind) for kind in ("", "*", "**", f"**{suffix}"))

    def add_folder(self, name: str) -> None:
        """One that may hold anything."""
        self.add_names([name, f"{name}/?"])

    def foresee(self, pattern: str, unsent: Iterable[str]) -> None:
        missed = (name for name in unsent if _is_inside(name) and not _is_hidden(name) and _finds(pattern, name))
        self.searches[_digest(pattern)] = next(missed, "")

    # The worker's side

    def has(self, name: str) -> bool:
        return _digest(name) in self.facts

    def may_have(self, name: str) -> bool:
        return self.has(name) or self._is_in_unread_folder(name)

    def missed_by(self, pattern: str) -> str | None:
        """A file that a search would find at the owner's and not here or, where that is not known, the pattern."""
        if self._is_in_unread_folder(pattern):
            return pattern
        if (foreseen := self.searches.get(_digest(pattern))) is not None:
            return foreseen or None
        parts = PurePosixPath(pattern).parts
        fixed = next((place for place, part in enumerate(parts) if glob.has_magic(part)), len(parts))
        if fixed == len(parts):
            return pattern if self.has(pattern) else None
        suffix = PurePosixPath(pattern).suffix
        is_deep = fixed < len(parts) - 1 or parts[-1] == "**"
        kind = ("**" if is_deep else "*") + ("" if glob.has_magic(suffix) else suffix)
        return pattern if _digest(str(PurePosixPath(*parts[:fixed], kind))) in self.facts else None

    def _is_in_unread_folder(self, name: str) -> bool:
        folders = PurePosixPath(name).parents if _is_inside(name) else ()
        return any(_digest(f"{folder}/?") in self.facts for folder in folders)


def spellings(path: Path, folder: Path) -> Iterator[str]:
    """The ways in which code comes to a file."""
    yield from (relative(path, folder), path.as_posix())
    if path.is_relative_to(home := with_home("~")):
        yield f"~/{relative(path, home)}"


def _finds(pattern: str, name: str) -> bool:
    """The file, or a folder above it."""
    if "**" in pattern:
        return fnmatch.fnmatch(name, pattern.replace("**/", "*"))
    return fnmatch.fnmatch("/".join(name.split("/")[: pattern.count("/") + 1]), pattern)


def _is_inside(name: str) -> bool:
    return not name.startswith(("../", "~/", "/")) and ":" not in name[:2]


def _is_hidden(name: str) -> bool:
    return any(part.startswith(".") for part in name.split("/"))


def _digest(name: str) -> str:
    """In one case, since the owner's system may not tell cases apart."""
    return hashlib.blake2b(name.casefold().encode(errors="surrogatepass"), digest_size=6).hexdigest()
