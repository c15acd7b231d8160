"""The answer to a worker that asks for the job's code."""

import functools
import importlib.metadata
from collections.abc import Mapping

from gradwire.core.job.bundle import Bundle
from gradwire.protocol import messages

_COMPANIONS = {"transformers": "accelerate"}  # which Trainer imports, and transformers does not install


def code_message(bundle: Bundle | None) -> tuple[messages.Message, list[bytes]]:
    if bundle is None or bundle.obstacle:
        reason = bundle.obstacle if bundle else "it has no job file, or no token with which to encrypt one"
        return messages.Refusal(f"the server cannot send its code: {reason}. Get a copy, and name it after `work`"), []
    installed = _distributions()
    imported = bundle.packages | {
        _COMPANIONS[name] for name in _COMPANIONS.keys() & bundle.packages if bundle.arguments is not None
    }
    packages = {name: installed[name][0] for name in sorted(imported) if name in installed}
    versions = {name: importlib.metadata.version(name) for name in packages.values()}
    data = [messages.DataEntry(file.name, file.size, file.digest) for file in bundle.data]
    sizes = [(name, len(content)) for name, content in bundle.files.items()]
    code = messages.Code(
        bundle.job, sizes, packages, bundle.withheld, bundle.originals, bundle.arguments, versions, data
    )
    return code, [*bundle.files.values()]


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()
