"""All the commands. Each imports what it needs when it runs, so that `--help` is instant."""

import click

from gradwire.cli import bench, check, control, demo, estimate, export, report, status, training
from gradwire.cli.wizard.command import wizard


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self.commands)


@click.group(
    cls=_Commands,
    commands=[
        demo.demo,
        wizard,
        training.launch,
        training.run,
        training.serve,
        training.work,
        training.token,
        check.check,
        estimate.estimate,
        control.control,
        status.status,
        report.report,
        export.export,
        bench.bench,
    ],
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 120},
)
@click.version_option(package_name="gradwire", message="gradwire %(version)s")
def gradwire() -> None:
    """Train one PyTorch model on the machines you have, over the network you have."""
