"""Starting a server, with the displays and exports that its settings ask for."""

from __future__ import annotations

import contextlib
import hmac
import logging
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

from gradwire.core.job.bundle import Bundle, make_script_bundle
from gradwire.core.job.source import BUILT_IN, JobSource
from gradwire.core.job.user_code import describe_exception
from gradwire.core.settings.address import Address
from gradwire.core.settings.declared import Settings
from gradwire.launch.friends.commands import reachable
from gradwire.launch.friends.consent import agreed
from gradwire.launch.processes.awake import staying_awake
from gradwire.launch.processes.threads import cpu_threads
from gradwire.monitor import exports
from gradwire.monitor.terminal import announce
from gradwire.monitor.web import WebView
from gradwire.server.run.setup import RunSetup
from gradwire.server.server import Server
from gradwire.server.stats.callbacks import Callback
from gradwire.server.storage.keys import keys_for_run
from gradwire.server.storage.run_folder import RunFolder

log = logging.getLogger(__name__)


@contextlib.contextmanager
def started_server(
    source: JobSource,
    chosen: Mapping[str, Any],
    folder: RunFolder,
    address: Address,
    say: Callable[[str], None],
    endless: bool = False,
    is_open_to_others: bool = True,
    script: Bundle | None = None,
) -> Iterator[tuple[Server, list[Callback]]]:
    """And the callbacks to run it with. The owner has agreed to send the `script`."""
    settings = Settings(**chosen)
    with contextlib.ExitStack() as stack:
        # Before the server, so that a missing extra or a taken port leaves no run folder behind.
        exports.check(settings)
        web = stack.enter_context(contextlib.closing(WebView(Address.parse(settings.web)))) if settings.web else None
        stack.enter_context(cpu_threads(settings.threads))
        stack.enter_context(staying_awake())
        setup = RunSetup(source, chosen, folder, endless)
        if script:
            setup.send_script(script)
        elif (
            setup.bundle
            and is_open_to_others
            and source.argument not in BUILT_IN
            and _lets_others_in(settings, address, folder)
        ):
            setup.review_bundle(agreed)
        server = stack.enter_context(contextlib.closing(Server(setup, address)))
        if web:
            web.show(folder.path.resolve().name, lambda: server.snapshot, _page_token(server) if web.is_private else "")
            say(f"The report is at http://{reachable(web.address)}{web.path}")
            if not web.is_private:
                log.warning("--web: anyone who can reach %s can read the run's figures", web.address)
        yield server, [announce, *_exports(settings, server, folder.path)]


def script_to_send(source: JobSource, settings: Settings, address: Address, folder: RunFolder) -> Bundle:
    bundle = make_script_bundle(source.script, settings.ship or (), settings.no_ship or (), settings.data or ())
    return agreed(bundle) if _lets_others_in(settings, address, folder) else bundle


def _lets_others_in(settings: Settings, address: Address, folder: RunFolder) -> bool:
    keys = keys_for_run(settings, address, folder.path)
    return keys is not None and not keys.is_own


def _page_token(server: Server) -> str:
    """It opens only this run's figures, which its log shows too, and an open page goes on after a resume."""
    return hmac.digest(server.keys.secret, server.identity[0].encode(), "sha256")[:16].hex() if server.keys else ""


def _exports(settings: Settings, server: Server, folder: Path) -> Iterator[Callback]:
    run = (server.snapshot.job, folder.resolve().name, *server.identity)
    stores: dict[str, Callable[[], exports.Store]] = {
        "tensorboard": lambda: exports.TensorBoard(folder, server.snapshot.samples),
        "mlflow": lambda: exports.MLflow(Path(settings.mlflow or ""), *run),
    }
    for flag in (flag for flag in stores if getattr(settings, flag)):
        try:
            yield exports.Export(stores[flag](), lambda: server.snapshot)
        except Exception as error:
            log.warning("--%s failed, and the run goes on without it: %s", flag, describe_exception(error))
