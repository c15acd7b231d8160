"""Set up `.venv` in this checkout, then run the demo, the tests or the checks. Needs only Python.

python dev.py demo | test [PYTEST ARGUMENTS] | check | gpu | install [EXTRA,...] | lowest [PYTEST ARGUMENTS]
"""

import configparser
import hashlib
import os
import shutil
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

ROOT = Path(__file__).resolve().parent
VENV = ROOT / ".venv"
SCRIPTS = VENV / ("Scripts" if os.name == "nt" else "bin")
CPU_TORCH = "torch==2.13.0+cpu"
PYTORCH_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"
TEST_EXTRAS = "dev,ray,tensorboard,mlflow,trainer,lightning,examples,quantised"
LOWEST_EXTRAS = ("ray", "tensorboard", "mlflow")
CORE_TESTS = ("tests/core", "tests/compression", "tests/protocol", "tests/monitor", "tests/server", "tests/worker")


def python(*arguments: str, quietly: bool = False, environment: dict[str, str] | None = None) -> int:
    output = subprocess.DEVNULL if quietly else None
    command = [str(SCRIPTS / "python"), *arguments]
    return subprocess.call(command, cwd=ROOT, stdout=output, stderr=output, env=os.environ | (environment or {}))


def pip_install(*arguments: str, quietly: bool = False) -> bool:
    return python("-m", "pip", "install", "--quiet", *arguments, quietly=quietly) == 0


def install(extras: str = "") -> None:
    stamp = VENV / f"installed-{hashlib.sha256((ROOT / 'setup.cfg').read_bytes() + extras.encode()).hexdigest()[:16]}"
    if stamp.exists():
        return
    print(f"Installing into {VENV}; this takes a few minutes the first time.", flush=True)
    if not (SCRIPTS / ("pip.exe" if os.name == "nt" else "pip")).exists():
        venv.create(VENV, with_pip=True)
    # On Linux the usual torch brings several GB of CUDA, which is of no use without an NVIDIA GPU.
    wants_cpu_build = sys.platform == "linux" and not shutil.which("nvidia-smi")
    if wants_cpu_build and python("-m", "pip", "show", "torch", quietly=True) != 0:
        _ = pip_install(CPU_TORCH, quietly=True) or pip_install("torch", "--index-url", PYTORCH_CPU_BUILDS)
    if not pip_install("--editable", f".[{extras}]" if extras else "."):
        sys.exit("the installation failed")
    stamp.touch()


def read_setup() -> configparser.ConfigParser:
    config = configparser.ConfigParser()
    config.read(ROOT / "setup.cfg")
    return config


def lowest(arguments: list[str]) -> int:
    """Test with each dependency at its lower bound, in an environment of its own."""
    config = read_setup()
    lists = [config["options"]["install_requires"], *(config["options.extras_require"][e] for e in LOWEST_EXTRAS)]
    pins = [line.replace(">=", "==") for lines in lists for line in lines.strip().splitlines()]
    venv.create(VENV / "lowest", with_pip=True)
    own_python = str(VENV / "lowest" / SCRIPTS.name / "python")
    if subprocess.call([own_python, "-m", "pip", "install", "--quiet", "--editable", ".[dev]", *pins], cwd=ROOT):
        sys.exit("the lower bounds cannot be installed together; they need Python 3.10 to 3.12")
    return subprocess.call([own_python, "-m", "pytest", *(arguments or CORE_TESTS)], cwd=ROOT)


def source_folders() -> dict[str, str]:
    """By the package that each installs as."""
    lines = read_setup()["options"]["package_dir"].strip().splitlines()
    return dict(line.replace(" ", "").split("=") for line in lines)


def test(arguments: list[str]) -> int:
    """Under PYTHONDONTWRITEBYTECODE, each of the many processes that tests start would compile the source anew."""
    python("-m", "compileall", "-q", *source_folders().values())
    return python("-m", "pytest", "-n", "2", "--dist", "worksteal", *arguments)


def gpu() -> int:
    """All that needs CUDA. The benchmark's step is so long that its speed-up is one in steps."""
    if python("-c", "import sys, torch; sys.exit(not torch.cuda.is_available())"):
        sys.exit("torch finds no CUDA device")
    speedup = "bench speedup gpt-14m --device cuda --link fast --step 5s --workers 2,4,8 --seeds 1 --no-baselines"
    results = [
        python("-m", "pytest", "-k", "cuda or gpu", "tests/compression", "tests/server/model", "tests/worker"),
        python("-m", "pytest", *(f"tests/api/test_{name}.py" for name in ("on_cuda", "adapters", "groups", "fsdp"))),
        python("bench/gpu_memory.py"),
        python("-m", "gradwire", *speedup.split()),
        python("bench/pace.py", "--cases", "gpt-124m"),
    ]
    return int(any(results))


def check() -> int:
    """mypy and import-linter cannot see through `package_dir`, so they get a copy laid out as installed."""
    with tempfile.TemporaryDirectory() as tree:
        for package, folder in source_folders().items():
            shutil.copytree(ROOT / folder, Path(tree, *package.split(".")), dirs_exist_ok=True)
        lint_imports = "import sys; from importlinter.cli import lint_imports; sys.exit(lint_imports(no_cache=True))"
        results = [
            python("-m", "ruff", "check", "."),
            python("-m", "ruff", "format", "--check", "."),
            python("-m", "mypy", "--package", "gradwire", environment={"MYPYPATH": tree}),
            python("-c", lint_imports, environment={"PYTHONPATH": tree}),
        ]
    return int(any(results))


def main() -> int:
    if sys.version_info < (3, 10):  # noqa: UP036
        sys.exit("gradwire needs Python 3.10 or newer")
    task, *arguments = sys.argv[1:] or [""]
    if task in ("demo", "install"):
        install("".join(arguments) if task == "install" else "")
        return python("-m", "gradwire", "demo", *arguments) if task == "demo" else 0
    if task in ("test", "check", "gpu"):
        install(TEST_EXTRAS)
        return test(arguments) if task == "test" else check() if task == "check" else gpu()
    if task == "lowest":
        return lowest(arguments)
    sys.exit(__doc__)


if __name__ == "__main__":
    sys.exit(main())
