"""`check` on a script."""

from pathlib import Path

import pytest

from gradwire.cli.main import main

SCRIPT = """
import torch, gradwire
from loops import POINTS, mlp, step
torch.manual_seed(0)
model, loader = mlp(), torch.utils.data.DataLoader(POINTS, 8)
optimizer = torch.optim.AdamW(model.parameters(), 0.01)
scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 160)
torch.save(model.state_dict(), "trained.pt")
with gradwire.join(model, optimizer, scheduler=scheduler) as run:
    for epoch in range(2):
        for batch in run.batches(loader):
            step(model, optimizer, batch)
            scheduler.step()
open("after the block", "w")
"""


@pytest.mark.parametrize(
    ("old", "new", "code", "told"),
    [
        ("", "", 0, ["so they share out each epoch", "160 steps", "train is ready to train"]),
        (", scheduler=scheduler", "", 2, ["CosineAnnealingLR would count one copy's steps"]),
        ("run.batches(loader)", "loader", 2, ["take the very same steps", "use run.batches(loader)"]),
        ("scheduler.step()", "{}['its own']", 1, ["KeyError: 'its own'"]),
    ],
)
def test_a_trial_names_what_would_go_wrong_and_leaves_no_trace(shell, old, new, code, told):
    Path("train.py").write_text(SCRIPT.replace(old, new))
    Path("trained.pt").write_text("precious")
    output = shell.start("check", "train.py").finish(code)
    assert all(text in output for text in told), output
    assert (
        Path("trained.pt").read_text() == "precious"
        and not Path("after the block").exists()
        and not Path("runs").exists()
    )


def test_a_scheduler_left_out_is_named_though_one_copy_takes_hardly_a_step(shell):
    step = "step(model, optimizer, batch)"
    script = SCRIPT.replace(step, f"import time; time.sleep(run.index == 0); {step}")
    Path("train.py").write_text(script.replace(", scheduler=scheduler", ""))
    assert "CosineAnnealingLR would count one copy's steps" in shell.start("check", "train.py").finish(2)


def test_a_script_that_joins_no_run_is_not_started(capsys):
    Path("train.py").write_text("open('ran', 'w')")
    assert main(["check", "train.py"]) == 2
    assert "with gradwire.join(model, optimizer) as run" in capsys.readouterr().err and not Path("ran").exists()
