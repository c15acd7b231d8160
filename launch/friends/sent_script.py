"""Runs a script that was sent from elsewhere, in its folder.

Usage: python -m gradwire.launch.friends.sent_script SCRIPT [ARGUMENT...]
"""

from __future__ import annotations

import _thread
import sys
from pathlib import Path

from torch.optim.optimizer import register_optimizer_step_pre_hook

from gradwire.core.errors import UsageError
from gradwire.core.job.lookout import Lookout, NotSent
from gradwire.launch.processes.interrupts import stop_with_parent
from gradwire.launch.scripts import run_as_main

_LEAVING_SECONDS = 60.0  # for its last push


def main() -> None:
    folder = Path.cwd()
    lookout = Lookout.start(folder, is_script=True)

    def before_step(*_: object) -> None:
        """From the first step on, what the script looks for is what it has written itself."""
        Lookout.stop(folder)
        if lookout:
            lookout.check()

    register_optimizer_step_pre_hook(before_step)
    stop_with_parent(_thread.interrupt_main, _LEAVING_SECONDS)
    try:
        run_as_main([str(folder / sys.argv[1]), *sys.argv[2:]])
    except NotSent as error:
        print(f"gradwire: {error}", file=sys.stderr)
        sys.exit(UsageError.exit_code)
    except KeyboardInterrupt:
        pass


if __name__ == "__main__":
    main()
