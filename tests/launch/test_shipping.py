"""What leaves the owner's machine, and what a worker does about the rest."""

import os
import shutil
import sys
import textwrap
from pathlib import Path

import pytest
import torch

from gradwire.cli.main import main
from gradwire.core.errors import UsageError
from gradwire.core.job.bundle import make_bundle
from gradwire.core.job.lookout import Lookout, ending_if_not_sent
from gradwire.core.job.source import open_job
from gradwire.core.project import folder as project_module
from gradwire.core.project.credentials import holds_secret
from gradwire.core.project.withheld import FILE_NAME, Withheld
from gradwire.core.settings.declared import Settings
from gradwire.launch import entry, startup
from gradwire.launch.friends import consent
from gradwire.launch.ray.shipping import runtime_environment, withheld_from_ray
from gradwire.server.storage.keys import make_token
from harness import EXACT, TESTS, Cluster, read_model

HEAD = """
import glob, importlib, json, os, pathlib, torch, gradwire
from concurrent.futures import ThreadPoolExecutor
HERE = pathlib.Path(__file__).parent
"""
JOB = """
def loss(model, batch):
    scale = 1.0
{body}
    return scale * model(batch).square().mean()

def model():
    layer = torch.nn.Linear(2, 1, bias=False)
    torch.nn.init.ones_(layer.weight)
    return layer

job = gradwire.Job(model=model, train=lambda: torch.ones(4, 2), loss=loss, batch_size=4,
                   optimizer=lambda model: torch.optim.SGD(model.parameters(), lr=0.01))
"""
FILES = {"scale.json": "10", "conf/more.yaml": "1", "tuning.py": "SCALE = 10", "notes.md": "", "../above.json": "1"}


@pytest.fixture(autouse=True)
def own_modules(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    yield
    forget_modules(tmp_path)


def forget_modules(folder):
    for name, module in list(sys.modules.items()):
        if str(getattr(module, "__dict__", {}).get("__file__")).startswith(str(folder)):
            del sys.modules[name]
    sys.path[:] = [place for place in sys.path if not place.startswith(str(folder))]


def write(files, folder="owner"):
    for name, text in files.items():
        path = Path(os.path.normpath(Path(folder, name)))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
    return str(Path(folder, "job.py").absolute())


def with_loss(body, **files):
    return write({**FILES, **files, "job.py": HEAD + JOB.format(body=textwrap.indent(body, "    "))})


def bundle_of(job, ship=(), no_ship=()):
    return make_bundle(open_job(job), ship, no_ship)


def loss_at_a_friends(bundle):
    forget_modules(Path.cwd())
    folder = Path("cache/jobs/friend").absolute()
    shutil.rmtree(folder, ignore_errors=True)
    job = write(bundle.files | {FILE_NAME: bundle.withheld}, folder)
    with pytest.MonkeyPatch.context() as patch, ending_if_not_sent():
        patch.chdir(folder)
        try:
            built = open_job(job).build({})
            return built.loss(built.model(), torch.ones(4, 2)).item()
        finally:
            Lookout.stop(folder)


LOOKS = {
    "exists": ("scale += (HERE / 'scale.json').exists()", "scale.json"),
    "is_file": ("scale += (HERE / ('sca' + 'le.json')).is_file()", "scale.json"),
    "is_dir": ("scale += (HERE / 'conf').is_dir()", "conf"),
    "isfile": ("scale += os.path.isfile('conf/more.yaml')", "conf/more.yaml"),
    "access": ("scale += os.access(b'scale.json', os.R_OK)", "scale.json"),
    "caught": ("try: scale = json.load(open('scale.json'))\nexcept FileNotFoundError: pass", "scale.json"),
    "swallowed": ("try: scale = json.loads((HERE / 'scale.json').read_text())\nexcept: pass", "scale.json"),
    "thread": ("scale += not ThreadPoolExecutor().submit(lambda: os.stat('scale.json')).exception()", "scale.json"),
    "glob": ("scale += len(glob.glob(f'{HERE}/*.json'))", "scale.json"),
    "Path.glob": ("scale += len(list((HERE / 'conf').glob('m*')))", "conf/more.yaml"),
    "rglob": ("scale += len(list(HERE.rglob('*.yaml')))", "conf/more.yaml"),
    "computed glob": ("scale += len(list(HERE.glob(chr(42) + '.json')))", "*.json"),
    "listdir": ("scale += len(os.listdir(HERE / 'conf'))", "conf/more.yaml"),
    "iterdir": ("scale += len(list((HERE / 'conf').iterdir()))", "conf/more.yaml"),
    "import": ("try: scale += importlib.import_module('tun' + 'ing').SCALE\nexcept ImportError: pass", "tuning.py"),
}


@pytest.mark.parametrize(("body", "name"), LOOKS.values(), ids=LOOKS)
def test_looking_for_what_was_not_sent_is_an_error_that_the_named_flag_mends(body, name):
    job = with_loss(body)
    with pytest.raises(UsageError) as caught:
        loss_at_a_friends(bundle_of(job))
    assert f"looks for {name}," in str(caught.value) and "--ship" in str(caught.value)
    assert loss_at_a_friends(bundle_of(job, ship=[name])) > 4


@pytest.mark.parametrize("path", ["HERE.parent / 'above.json'", "{above!r}", "'.env'"])
def test_a_file_that_cannot_be_sent_is_an_error_too(path):
    above = Path("above.json").absolute()
    job = with_loss(f"scale += os.path.exists({path.format(above=str(above))})", **{".env": ""})
    bundle = bundle_of(job).if_agreed
    above.unlink()  # as on another machine
    with pytest.raises(UsageError, match="must lie in the job's folder and be no dot-file"):
        loss_at_a_friends(bundle)


def test_a_folder_too_large_to_list_counts_as_holding_anything(monkeypatch):
    monkeypatch.setattr(project_module, "_MAX_ENTRIES", 8)
    job = with_loss("scale += os.path.exists(f'big/{7}')", **{f"big/{number}": "" for number in range(9)})
    with pytest.raises(UsageError, match="looks for big/7"):
        loss_at_a_friends(bundle_of(job))


def test_what_the_owner_lacks_too_or_what_is_only_passed_over_is_no_error():
    body = """
scale += (HERE / "absent.json").exists() + len(list(HERE.glob("*.pt"))) + len(glob.glob("other*.json"))
(HERE / "conf" / "more.yaml").resolve()
(HERE / "notes.md").write_text("its own"), (HERE / "notes.md").read_text()
import colorsys, importlib.metadata
importlib.metadata.version('torch')
try: import absent_module
except ImportError: pass
"""
    assert loss_at_a_friends(bundle_of(with_loss(body, **{"absent_module/log.txt": ""}))) == 4


def test_a_cache_that_a_library_keeps_near_the_job_is_no_file_of_the_owners(tmp_path):
    cached = tmp_path / ".cache" / "hub" / "config.json"
    body = "pathlib.Path(os.environ['XDG_CACHE_HOME']).with_name('.cache').joinpath('hub', 'config.json')"
    job = with_loss(f"scale += {body}.exists()", **{"../.cache/hub/config.json": "{}"})
    source = open_job(job)
    with source.reads.recording():
        cached.read_text()
    bundle = make_bundle(source, (), ())
    cached.unlink()
    assert not bundle.kept and loss_at_a_friends(bundle) == 4


def test_the_owners_worker_trains_the_owners_model_and_a_guest_is_stopped_before_it_sends_any(capsys):
    job = with_loss("name = HERE / ('sca' + 'le.json')\nif name.exists(): scale = json.loads(name.read_text())")
    with Cluster(job, out=Path("run").absolute(), **EXACT) as cluster:  # `work` changes this process's folder
        assert main(["control", "run", "invite", "ada"]) == 0
        told, token = capsys.readouterr().out.split("--token ")
        assert "is sent job.py (" in told
        work = ["work", "--server", str(cluster.server.address), "--trust-code", "--device", "cpu"]
        assert main([*work, "--token", token.split()[0]]) == 2
        assert "--ship scale.json" in capsys.readouterr().err
        assert main([*work, "--name", "own"]) == 0
        assert cluster.finish()["shares"]["own"] == 1
    torch.testing.assert_close(read_model("run")["weight"], torch.full((1, 2), 1 - 0.01 * 10 * 4))


def test_the_owners_worker_gets_the_servers_files_after_the_owner_has_edited_them():
    job = with_loss("scale = json.loads((HERE / 'scale.json').read_text())")
    with Cluster(job, out=Path("run").absolute(), **EXACT) as cluster:
        write({"job.py": "half written", "scale.json": "0"})
        assert main(["work", "--server", str(cluster.server.address), "--trust-code", "--device", "cpu"]) == 0
        cluster.finish()
    torch.testing.assert_close(read_model("run")["weight"], torch.full((1, 2), 0.6))


CODE = {
    "job.py": HEAD
    + """
import loading, parts
from loading import held_out as checks

def train():
    import by_train
    return rows()

def rows():
    import by_helper

def transform(batch, train):
    return parts.flip(batch) if train else batch

def job():
    def export(model, folder):
        import by_export
    return gradwire.Job(model=lambda: getattr(parts, "N" + "et")().train(), train=train, val=checks, export=export,
                        transform=transform, collate=loading.Source().collate)

if __name__ == "__main__":
    import by_main
""",
    "loading.py": """
def held_out():
    import by_val
def train():
    import by_name_alone
class Source:
    def __init__(self):
        import by_source
    def collate(self, items):
        import by_collate
""",
    "parts.py": """
import importlib, torch
class Net(torch.nn.Module):
    def forward(self, x):
        import for_forward
def flip(batch):
    return importlib.import_module("for_transform").flip(batch)
""",
    "for_transform.py": "from for_deep import *\ndef flip(batch):\n    return deep(batch)",
    "for_deep.py": "def deep(batch):\n    import for_deeper",
    **{f"by_{name}.py": "" for name in ("train", "helper", "export", "main", "val", "name_alone", "source", "collate")},
    **{f"for_{name}.py": "" for name in ("forward", "deeper")},
}


def test_code_that_only_the_server_runs_stays_home():
    bundle = bundle_of(write(CODE))
    assert bundle.files.keys() == bundle.if_agreed.files.keys() == {name for name in CODE if not name.startswith("by_")}


SECRETS = [
    ("db.py", "URL = 'postgresql://me:hunter2@db.example/rows'"),
    ("db.py", "connect(user='me', password='hunter2')"),
    ("db.py", "DB_PASS: str = 'hunter2'"),
    ("db.py", "connect('host=db user=me password=hunter2')"),
    ("db.py", "os.environ['WANDB_API_KEY'] = '0f3a'"),
    ("db.py", f"login('sk-{'x' * 30}')"),
    ("db.py", f"TOKEN = '{'a1' * 16}'"),
    ("a.yaml", "api_key: hunter2"),
    ("a.json", '{"clientSecret": "hunter2"}'),
    ("a.ini", "password = hunter2"),
]
HARMLESS = [
    "tokenizer.pad_token = '<pad>'; eos_token = 'endoftext'; key = 'encoder.layers.0.attention.weight'",
    "password = os.environ['PASSWORD']; connect(password=password, api_key=None)",
    "URL = f'postgresql://{user}:{password}@db.example/rows'; home = 'https://example.com:80/a@b'",
    "first_pass = 'forward'; secret = ''",
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16"])
def test_what_looks_like_a_credential(encoding):
    assert [text for name, text in SECRETS if not holds_secret(name, text.encode(encoding))] == []
    assert [text for text in HARMLESS if holds_secret("a.py", text.encode(encoding))] == []


def test_a_secret_goes_only_by_its_own_name():
    secrets = {"tuning.py": "PASSWORD = 'hunter2'", "conf/a.yaml": "api_key: hunter2", "conf/secrets.json": "{}"}
    job = with_loss("import tuning; open('conf/a.yaml')", **secrets)
    for ship in ([], ["."], ["*.py", "conf", "**/*.yaml"]):
        assert not bundle_of(job, ship).if_agreed.files.keys() & secrets.keys()
    assert bundle_of(job, list(secrets)).files.keys() == {"job.py", *secrets}
    assert "job.py itself is not sent" in bundle_of(with_loss("password = 'hunter2'")).obstacle
    assert not bundle_of(job, ["job.py"]).obstacle


@pytest.mark.parametrize(
    "path",
    [
        "conf/more.yaml",
        "./conf/",
        "owner/conf/more.yaml",
        "{}/owner/conf",
        "~/conf",
        "conf\\more.yaml",
        "more.yaml",
        "owner/../owner/conf",
        "*.yaml",
        "owner/conf/*",
    ],
)
def test_no_ship_takes_a_path_as_people_type_it(path, monkeypatch):
    job = with_loss("open('conf/more.yaml'), open('scale.json')")
    for name in ("HOME", "USERPROFILE"):
        monkeypatch.setenv(name, str(Path(job).parent))
    bundle = bundle_of(job, ["."], [path.format(Path.cwd())])
    assert bundle.kept == {"conf/more.yaml": "--no-ship"} and "scale.json" in bundle.files
    assert "conf/more.yaml" not in bundle.if_agreed.files | bundle.for_owner.files


def test_a_slip_in_no_ship_is_refused():
    with pytest.raises(UsageError, match=r"--no-ship scael\.json: no such file"):
        bundle_of(with_loss("pass"), no_ship=["scael.json"])


@pytest.mark.parametrize(
    ("answers", "sent"), [([False], []), ([True, False], ["job.py"]), ([True, True], ["job.py", "scale.json"])]
)
def test_at_a_terminal_the_owner_sees_the_list_before_the_port_opens(answers, sent, monkeypatch, capsys):
    shown = []

    def confirm(*_, **__):
        shown.append(capsys.readouterr().out)
        return answers[len(shown) - 1]

    monkeypatch.setattr(consent, "_has_terminal", lambda: True)
    monkeypatch.setattr(consent.click, "confirm", confirm)
    monkeypatch.setattr(startup, "Server", lambda setup, _: sys.exit(setup.bundle))
    with pytest.raises(SystemExit) as started:
        entry.serve("serve", with_loss("open('scale.json')"), {"token": make_token()})
    assert list(started.value.code.files) == sent and bool(started.value.code.obstacle) == (not sent)
    assert [text.splitlines()[1].split()[0] for text in shown] == ["job.py", "scale.json"][: len(answers)]


def test_ray_is_sent_no_secret_unnamed_and_nothing_that_no_ship_names():
    source = open_job(with_loss("pass", **{".env": "", "db.py": SECRETS[0][1], "hub.yaml": "api_key: hunter2"}))
    settings = Settings(ship=["hub.yaml"], no_ship=["owner/conf"])
    excluded = runtime_environment(source, settings, [])["excludes"]
    assert {name for name in excluded if name[0] == "/"} == {"/.env", "/db.py", "/conf/more.yaml"}
    withheld = Withheld.decode(withheld_from_ray(source, settings))
    assert withheld.has("db.py") and withheld.missed_by("conf/*") and not withheld.missed_by("*.json")


def test_a_stored_list_of_unsent_files_still_reads():
    withheld = Withheld.decode((TESTS / "stored_runs" / "withheld-1").read_bytes())
    assert withheld.has("conf/more.yaml") and not withheld.has("job.py")
    assert withheld.missed_by("conf/*.yaml") == "conf/more.yaml"
