import codecs
from pathlib import Path

import pytest

from gradwire.core.errors import UsageError
from gradwire.core.job.source import open_job
from gradwire.core.settings.address import Address
from gradwire.core.settings.config import format_config, gather_settings
from gradwire.core.settings.declared import Settings
from gradwire.server.run.choices import check_settings
from harness import read_model

CONFIG = '# réglages\nmode = "sync"\nmax-time = "1h30m"\nname = "lab"\n\n[args]\nhidden-size = 8\n'
EXPECTED = {"mode": "sync", "max_time": 5400.0, "args": {"hidden_size": "8"}}


def read(content, command="serve", **flags):
    Path("run.toml").write_bytes(content if isinstance(content, bytes) else content.encode())
    return gather_settings(command, {"config": "run.toml", **flags})


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_config_file_as_editors_save_it(encoding, newline):
    assert read(CONFIG.replace("\n", newline).encode(encoding)) == EXPECTED


def test_a_flag_beats_the_environment_which_beats_the_file(monkeypatch):
    assert read('token = "file"')["token"] == "file"
    monkeypatch.setenv("GRADWIRE_TOKEN", "environment")
    assert read('token = "file"')["token"] == "environment"
    assert read('token = "file"', token="flag")["token"] == "flag"
    assert read(CONFIG, args=["depth=2"])["args"] == {"hidden_size": "8", "depth": "2"}


@pytest.mark.parametrize("version", ["1", '"1"', "1.0", "' 1'"])
def test_the_format_may_be_quoted_as_any_number_may(version):
    assert read(f"format = {version}\n{CONFIG}") == EXPECTED


def test_a_written_config_reads_back():
    assert read(format_config(EXPECTED)) == EXPECTED


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        ("epocs = 3", "unknown key 'epocs' \\(did you mean 'epochs'"),
        ("Epochs = 3", "did you mean 'epochs'"),
        ('mode = "snyc"', "did you mean 'sync'"),
        ("epochs = 0", "run.toml: --epochs 0"),
        ("mode = sync", "cannot read the config file run.toml.*line 1"),
        ('out = "C:\\new\\runs"', "Windows path"),
        ("format = 2", "config format 2"),
        ("format = true", "config format True"),
        (b"# r\xe9glages", "save it as UTF-8"),
    ],
)
def test_a_mistake_in_a_config_file_is_named(content, complaint):
    with pytest.raises(UsageError, match=complaint):
        check_settings(Settings(**read(content)))


@pytest.mark.parametrize(
    ("written", "host", "port"),
    [
        ("lab-3", "lab-3", 5555),
        (" lab.example:70 ", "lab.example", 70),
        ("tcp://10.0.0.1:6000/", "10.0.0.1", 6000),
        ("[::1]:6000", "::1", 6000),
        ("tcp://[::1]", "::1", 5555),
        ("::1", "::1", 5555),
        ("*:0", "0.0.0.0", 0),
    ],
)
def test_addresses(written, host, port):
    assert Address.parse(written) == Address.parse(str(Address(host, port))) == Address(host, port)


@pytest.mark.parametrize("written", ["", "5555", "host:port", "host:70000", "http://host:80", "a b", "[::1", "a:1:2"])
def test_what_is_no_address_is_refused(written):
    with pytest.raises(UsageError, match="cannot read the address"):
        Address.parse(written)


ARGUMENTS = """
import pathlib, typing, gradwire
def job(must: int, rate=0, on=False, label: "str | None" = None, path: typing.Optional[pathlib.Path] = None, sizes=()):
    return gradwire.Job(model=lambda: (must, rate, on, label, path, sizes), train=list)
"""


def test_arguments_are_read_as_the_types_that_the_job_declares():
    Path("job.py").write_bytes(codecs.BOM_UTF8 + ARGUMENTS.replace("\n", "\r\n").encode())
    source = open_job("job.py")
    given = {"must": "3", "rate": "1e-3", "on": "yes", "label": "007", "path": "12", "sizes": "[1, 2]"}
    assert source.build(given).model() == (3, 1e-3, True, "007", Path("12"), [1, 2])
    for args, complaint in [
        ({}, "needs --arg must=VALUE"),
        ({"must": "1.5"}, "the job expects int"),
        ({"must": "1", "rat": "1"}, "did you mean 'rate'"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            source.build(args)
    Path("job.py").write_text(ARGUMENTS)
    assert open_job("job.py").digest == source.digest


def test_a_job_in_a_folder_with_spaces_imports_its_neighbours_and_takes_arguments(shell, tmp_path):
    folder = tmp_path / "my projects é"
    folder.mkdir()
    (folder / "server.py").write_text("import torch\nmake = lambda outputs: torch.nn.Linear(2, outputs)\n")
    (folder / "my job.py").write_text(
        "import gradwire, torch, server\n"
        "def job(outputs=2):\n"
        "    return gradwire.Job(model=lambda: server.make(outputs), train=lambda: [(torch.ones(2), 1)] * 64)\n"
    )
    Path("run.toml").write_bytes(b'\xef\xbb\xbfworkers = 1\r\nout = "my run"\r\n')
    shell.start("run", folder / "my job.py", "--arg", "outputs=5", "--config", "run.toml").finish()
    assert read_model("my run")["weight"].shape == (5, 2)
