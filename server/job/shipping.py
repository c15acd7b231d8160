"""The answer to a worker that asks for the job's code."""

import functools
import importlib.metadata
from collections.abc import Mapping

from gradwire.core.job.bundle import Bundle
from gradwire.protocol import messages


def code_message(bundle: Bundle | None) -> tuple[messages.Message, list[bytes]]:
    if bundle is None or bundle.obstacle:
        reason = bundle.obstacle if bundle else "it has no job file, or no token with which to encrypt one"
        return messages.Refusal(f"the server cannot send its code: {reason}. Get a copy, and name it after `work`"), []
    installed = _distributions()
    packages = {name: installed[name][0] for name in sorted(bundle.packages) if name in installed}
    sizes = [(name, len(data)) for name, data in bundle.files.items()]
    return messages.Code(bundle.job, sizes, packages, bundle.withheld, bundle.originals), [*bundle.files.values()]


@functools.cache
def _distributions() -> Mapping[str, list[str]]:
    return importlib.metadata.packages_distributions()
