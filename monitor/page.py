"""The report: one HTML page that needs nothing else, and runs no script."""

from __future__ import annotations

import base64
import html
from collections.abc import Iterator, Mapping

from gradwire.core.records import Snapshot
from gradwire.core.text import format_duration, printable
from gradwire.monitor.figures import Rows, assessments, describe_finding, overview, tables

_POLICY = "default-src 'none'; img-src data:; style-src 'unsafe-inline'"
_STYLE = """
body { font: 15px/1.45 system-ui, sans-serif; color: #1d232a; background: #fff; max-width: 1400px; margin: 2em auto;
       padding: 0 1em }
.plots { display: grid; grid-template-columns: repeat(auto-fill, minmax(min(400px, 100%), 1fr)); gap: 1em }
img { width: 100% }
.wide { overflow-x: auto }
table { border-collapse: collapse; font-variant-numeric: tabular-nums; font-size: 14px }
th, td { text-align: left; padding: .25em .9em .25em 0; border-bottom: 1px solid #dde2e7 }
.finding { color: #9a4b00 }
"""


def render_page(
    runs: Mapping[str, Snapshot],
    plots: Mapping[str, bytes],
    refresh_seconds: int | None = None,
    differences: Rows | None = None,
) -> str:
    title = _plain(f"gradwire: {', '.join(runs)}")
    pictures = (
        f'<img alt="{name}" src="data:image/png;base64,{base64.b64encode(png).decode()}">'
        for name, png in plots.items()
    )
    parts = [
        '<!doctype html><html lang="en"><head><meta charset="utf-8">',
        f'<meta http-equiv="Content-Security-Policy" content="{_POLICY}">',
        '<meta name="viewport" content="width=device-width, initial-scale=1">',
        f'<meta http-equiv="refresh" content="{refresh_seconds}">' if refresh_seconds else "",
        f'<link rel="icon" href="data:,"><title>{title}</title><style>{_STYLE}</style></head><body><h1>{title}</h1>',
        f'<h2>What differs</h2><div class="wide">{_table(differences)}</div>' if differences else "",
        *(part for label, run in runs.items() for part in _health(label, run)),
        f'<div class="plots">{"".join(pictures)}</div>',
        *(part for label, run in runs.items() for part in _details(label, run)),
        "</body></html>",
    ]
    return "\n".join(parts)


def _health(label: str, run: Snapshot) -> Iterator[str]:
    status = f"stopped early: {run.stop_reason}" if run.stop_reason else f"{run.status}, {run.progress:.0%}"
    status += "" if run.seconds_left is None else f", {format_duration(run.seconds_left)} left"
    status += f", about {run.scaling.speed_up:g}x one machine" if run.scaling and run.scaling.speed_up else ""
    yield f"<h2>{_plain(f'{label}: {status}')}</h2><ul>"
    yield from (f"<li>{_plain(finding.text)}</li>" for finding in assessments(run))
    yield from (f'<li class="finding">{_plain(describe_finding(finding))}</li>' for finding in run.findings)
    yield "</ul>"


def _details(label: str, run: Snapshot) -> Iterator[str]:
    yield f"<h2>Figures of {_plain(label)}</h2><table>"
    yield from (f"<tr><th>{subject}</th><td>{_plain(line)}</td></tr>" for subject, line in overview(run).items())
    yield "</table>"
    for title, rows in tables(run).items():
        yield f'<h3>{title}</h3><div class="wide">{_table(rows)}</div>'


def _table(rows: Rows) -> str:
    tags = ["th", *["td"] * (len(rows) - 1)]
    lines = ("".join(f"<{tag}>{_plain(cell)}</{tag}>" for cell in row) for tag, row in zip(tags, rows, strict=True))
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def _plain(text: str) -> str:
    return html.escape(printable(text))
