"""`work` with no job: the server's code, in the user's cache folder and with their consent."""

from __future__ import annotations

import contextlib
import hashlib
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import click
import filelock
import msgspec
import platformdirs

from gradwire.core.errors import GradwireError, JobDiffersError, UsageError
from gradwire.core.job.lookout import Lookout
from gradwire.core.job.source import JobSource, open_job
from gradwire.core.project.withheld import FILE_NAME
from gradwire.core.settings.address import Address
from gradwire.core.settings.config import TOKEN_VARIABLE
from gradwire.core.settings.declared import Settings, as_flags
from gradwire.core.text import command_line, format_bytes, printable
from gradwire.launch.friends.consent import script_lines
from gradwire.launch.friends.fetched_data import fetch_data
from gradwire.launch.friends.fetched_script import run_fetched_script
from gradwire.launch.friends.packages import check_packages, named_packages
from gradwire.monitor.terminal import Terminal
from gradwire.protocol.messages import Code
from gradwire.protocol.tokens import Token
from gradwire.protocol.user_secret import own_keys
from gradwire.worker.fetcher import Fetcher

_NO_CONSENT = (
    "with no job, `work` fetches the server's code and runs it with your rights, and nobody is at a terminal to "
    "agree: add --trust-code if you trust the run's owner"
)


def work_on_fetched_job(chosen: Mapping[str, Any], work: Callable[[JobSource, Mapping[str, Any]], None]) -> None:
    """If the server comes back with other code, that is fetched in turn."""
    settings = Settings(**chosen)
    if not settings.trust_code and not (sys.stdin and sys.stdin.isatty()):
        raise UsageError(_NO_CONSENT)
    flags = as_flags(
        {name: value for name, value in chosen.items() if name != "token" or value != os.environ.get(TOKEN_VARIABLE)}
    )
    chosen = {**chosen, "token": _token_that_proves_the_server(settings).text()}  # it may have been a relative path
    earlier: tuple[Path, JobDiffersError] | None = None
    while True:
        with Terminal(settings.log):
            code, files = Fetcher(Settings(**chosen)).fetch()
        stored = files | ({FILE_NAME: code.withheld} if code.withheld else {})
        folder = _folder_for(stored | {entry.name: entry.digest.encode() for entry in code.data})
        if code.arguments is not None:
            _store(folder, stored)
            if _work_on_script(code, files, folder, Settings(**chosen), flags) and settings.stay:
                continue
            return
        if earlier and earlier[0] == folder:
            raise earlier[1]
        if not settings.token and _are_unchanged(code, files):  # the owner's own worker, which may read all they have
            job, place, roots = Path(code.originals[code.job]), Path(code.originals["."]), _import_roots(code)
        else:
            _store(folder, stored)
            job, place, roots = folder / code.job, folder, []
        if not settings.trust_code:
            _ask(settings.server, job.parent, files, [])
        try:
            with _inside(place, job.parent, roots), _naming_missing_packages(code), contextlib.ExitStack() as stack:
                source = open_job(job)
                stack.callback(source.unload)
                return work(source, chosen)
        except JobDiffersError as error:
            earlier = (folder, error)


def _work_on_script(code: Code, files: Mapping[str, bytes], folder: Path, settings: Settings, flags: list[str]) -> bool:
    """Whether it came to its end."""
    check_packages(code, flags)
    size = sum({entry.digest: entry.size for entry in code.data}.values())
    data = f"{len(code.data)} file(s) of data ({format_bytes(size)}), fetched once you agree" if code.data else ""
    if not settings.trust_code:
        _ask(settings.server, folder, files, script_lines(code.arguments, data))
    fetch_data(code.data, _cache() / "data", folder, settings)
    print(f"Running {printable(code.job)} in {folder}", flush=True)
    return run_fetched_script(code, folder, settings)


def _cache() -> Path:
    return platformdirs.user_cache_path("gradwire", appauthor=False).resolve()


def _token_that_proves_the_server(settings: Settings) -> Token:
    """Any user of a machine may listen on its loopback, so being there proves nothing."""
    if settings.token:
        return Token.read(settings.token)
    if Address.parse(settings.server).is_loopback() and (keys := own_keys()):
        return keys.token
    raise UsageError("with no job, `work` runs the server's code, so it needs the --token that proves who that is")


def _are_unchanged(code: Code, files: Mapping[str, bytes]) -> bool:
    """The owner may have gone on editing since the server started."""
    try:
        is_here = Path(code.originals["."]).is_dir()
        return is_here and all(Path(code.originals[name]).read_bytes() == content for name, content in files.items())
    except (KeyError, OSError):
        return False


def _import_roots(code: Code) -> list[str]:
    """The server may have found some of the owner's modules through its PYTHONPATH."""
    modules = ((name, Path(path)) for name, path in code.originals.items() if name.endswith(".py"))
    return list(dict.fromkeys(str(path.parents[name.count("/")]) for name, path in modules))


def _folder_for(files: Mapping[str, bytes]) -> Path:
    digest = hashlib.sha256(msgspec.msgpack.encode(sorted(files.items()))).hexdigest()
    return _cache() / "jobs" / digest[:32]


def _store(folder: Path, files: Mapping[str, bytes]) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(folder.with_suffix(".lock")):  # other workers of this machine share it
            for name, content in files.items():
                path = folder / name
                if not path.resolve().is_relative_to(folder):
                    raise GradwireError(f"{path} leads out of the cache folder; remove {folder}")
                if not path.is_file() or path.read_bytes() != content:
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(content)
    except OSError as error:
        raise GradwireError(f"cannot store the job's files in {folder}: {error}") from None


def _ask(server: str, folder: Path, files: Mapping[str, bytes], further: list[str]) -> None:
    print(f"The server at {server} sends these files. They run with your rights, and can do all that you can:")
    for name, content in files.items():
        print(f"  {printable(name)} ({format_bytes(len(content))})")
    print(*further, f"You can read them in {folder}", sep="\n")
    with contextlib.suppress(click.Abort):
        if click.confirm("Run them?", default=False):
            return
    raise UsageError("the server's code was not run, since you did not agree")


@contextlib.contextmanager
def _inside(place: Path, folder: Path, roots: list[str]) -> Iterator[None]:
    """So that the job in `folder` finds its files by their relative paths, and its modules."""
    before, searched = Path.cwd(), list(sys.path)
    os.chdir(place)
    sys.path[:0] = [str(folder), *roots]
    try:
        yield
    finally:
        os.chdir(before)
        sys.path[:] = searched
        Lookout.stop(folder)


@contextlib.contextmanager
def _naming_missing_packages(code: Code) -> Iterator[None]:
    """Only once an import fails, since some are for the data, which stays with the server."""
    missing = sorted({name for module, name in named_packages(code).items() if not importlib.util.find_spec(module)})
    install = command_line([sys.executable, "-m", "pip", "install", *missing])
    under_uvx = " ".join(f"--with {package}" for package in missing)
    advice = f"This machine lacks {', '.join(missing)}. Install with:\n  {install}\nor give uvx: {under_uvx}"
    try:
        yield
    except GradwireError as error:
        if missing and "ModuleNotFoundError" in str(error):
            raise UsageError(f"{error}\n{advice}") from error.__cause__
        if isinstance(error.__cause__, FileNotFoundError | ModuleNotFoundError):
            raise UsageError(f"{error}\nIf that is a file of the owner's, their --ship sends it.") from error.__cause__
        raise
