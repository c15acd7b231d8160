import http.client
import os
import re
import shutil
import socket
import subprocess
from pathlib import Path

import pytest

import gradwire
import toy_job
from gradwire.cli.main import main
from gradwire.server.stats.replay import load_snapshot
from harness import EXACT, TOY_JOB, free_port, in_thread, read_events, train, wait_for_output, wait_until

HOSTILE = "<script>document.title='hacked'</script>"
PLOTS = {"loss", "validation", "accuracy", "learning-rate", "gradient", "time", "throughput", "compression"}
CHROMIUM = shutil.which("chromium") or shutil.which("chromium-browser")


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folders = [tmp_path_factory.mktemp("runs") / name for name in ("dense", "_sparse $^$")]
    train(toy_job.job(samples=600), workers=1, out=folders[0], worker_settings={"name": HOSTILE}, **EXACT)
    train(toy_job.job(samples=600), workers=1, out=folders[1])
    return folders


@pytest.fixture(scope="module")
def page(runs):
    assert main(["report", *map(str, runs)]) == 0
    return runs[0] / "comparison" / "report.html"


def test_several_runs_make_one_self_contained_page_and_pngs(page):
    text = page.read_text(encoding="utf-8")
    assert {path.stem for path in page.parent.glob("*.png")} == PLOTS
    assert (page.parent / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert all(target.startswith("data:") for target in re.findall(r'(?:src|href)="([^"]*)"', text))
    assert "dense: completed" in text and "_sparse $^$: completed" in text
    assert "<script" not in text and "&lt;script&gt;" in text


def test_a_comparison_starts_with_what_differs(page):
    text = page.read_text(encoding="utf-8")
    first = text[: text.index("</table>")]
    assert "<h2>What differs</h2>" in first and "<img" not in first
    assert "<td>--up</td>" in first and "<td>time</td>" in first and "<td>status</td>" not in first


def test_runs_of_unlike_quality_show_both_losses(runs, capsys):
    short = train(toy_job.job(samples=600), workers=1, steps=2, out="short")
    assert main(["report", "short", str(runs[1])]) == 0
    row = re.search(r"^ *validation loss +(\S+) +(\S+)", capsys.readouterr().out, re.M)
    assert float(row[2]) < float(row[1]) == pytest.approx(short["validation"]["loss"], rel=1e-2)


@pytest.mark.skipif(not CHROMIUM, reason="needs Chromium")
def test_the_page_in_a_browser(page, tmp_path):
    flags = "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking"
    flags += " --disable-component-update --disable-sync --dump-dom"
    flags += " --no-sandbox" if hasattr(os, "geteuid") and os.geteuid() == 0 else ""
    offline = "--host-resolver-rules=MAP * ~NOTFOUND"
    command = [CHROMIUM, *flags.split(), offline, f"--user-data-dir={tmp_path / 'profile'}", page.as_uri()]
    document = subprocess.run(command, capture_output=True, text=True, check=True, timeout=120).stdout
    assert "<title>gradwire: dense, _sparse $^$</title>" in document
    assert set(re.findall(r'<img alt="([^"]+)"', document)) == PLOTS
    assert "Verifiably improving" in document


def test_a_killed_run_loads_back(runs):
    folder = Path(shutil.copytree(runs[0], "killed"))
    (folder / "summary.json").unlink()
    content = (folder / "metrics.jsonl").read_bytes()
    (folder / "metrics.jsonl").write_bytes(content[: content.index(b'"round":41,')])
    run = load_snapshot(folder)
    assert (run.status, run.rounds, run.samples, run.job) == ("unfinished", 40, 400, "job")
    assert run.history["loss"][:40] == load_snapshot(runs[0]).history["loss"][:40]


def test_work_that_a_crash_lost_is_not_plotted_twice():
    job = toy_job.job(samples=200)
    train(job, workers=1, out="run", **EXACT)
    train(job, workers=1, out="run", epochs=2, resume=True, **EXACT)
    max(Path("run/checkpoints").glob("round-*")).unlink()
    train(job, workers=1, out="run", epochs=3, resume=True, **EXACT)
    assert len(read_events("run", "round")) == 80
    assert [samples for samples, _ in load_snapshot(Path("run")).history["lr"]] == list(range(10, 601, 10))


def test_a_folder_without_a_run_is_named(capsys):
    assert main(["report", "nowhere"]) == 2
    assert "nowhere is not a run folder" in capsys.readouterr().err


def fetch(port, path="/", **headers):
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=120)
    try:
        connection.request("GET", path, headers=headers)
        response = connection.getresponse()
        return response.status, response.read().decode()
    except ConnectionError:
        return None, ""
    finally:
        connection.close()


def test_web_serves_the_page_during_a_run(capsys):
    port, address, looked = free_port(), f"127.0.0.1:{free_port()}", []

    def hold_the_last_epoch(epoch):
        wait_until(lambda: epoch < 2 or looked)
        return range(400)

    job = toy_job.job(samples=400, sampler=hold_the_last_epoch)
    serving = in_thread(gradwire.serve, job, bind=address, web=port, epochs=3)
    try:
        page = wait_for_output("Listening").split(f"The report is at http://127.0.0.1:{port}")[1].split()[0]
        assert "job-1: starting" in fetch(port, page)[1]
        working = in_thread(gradwire.work, job, server=address, name="lab-3")
        text = wait_until(lambda: '<img alt="loss"' in (text := fetch(port, page)[1]) and text)
        assert 'http-equiv="refresh"' in text and "lab-3" in text and "job-1: running" in text
        assert fetch(port, "/../run.json")[0] == 404
        assert fetch(port, page, Host="example.invalid")[0] == 403
        for path in ("/", "/?token=", page[:-1], "/?token=%C3%A9"):  # as another user of the machine would ask
            status, text = fetch(port, path)
            assert status == 403 and "needs a token" in text and "lab-3" not in text
    finally:
        looked.append(True)
    assert serving.result(120)["status"] == "completed"
    working.result(120)
    assert fetch(port)[0] is None
    assert "\x1b" not in capsys.readouterr().out  # it is piped


def test_a_web_port_in_use_is_named(capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["serve", TOY_JOB, "--web", str(taken.getsockname()[1])]) == 1
    assert "--web cannot listen" in capsys.readouterr().err
    assert not Path("runs").exists()
