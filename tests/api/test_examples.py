import re
import runpy
import shutil
from pathlib import Path
from pydoc_data.topics import topics

import pytest
import torch

from gradwire.cli.main import main
from gradwire.core.job.source import open_job
from gradwire.jobs.fashion import DEBIAN_FOLDER
from harness import ROOT, Cluster, free_port, read_model, train
from simulated import simulate

EXAMPLES = ROOT / "examples"
GPT2 = "distilbert/distilgpt2"


@pytest.mark.skipif(not Path(DEBIAN_FOLDER).exists(), reason="needs Debian's dataset-fashion-mnist")
def test_the_resnet_learns():
    summary = simulate(EXAMPLES / "resnet.py", 2, epochs=0.12, val_batches=8, out="run")
    assert summary["validation"]["metrics"]["accuracy"] > 0.55
    assert min(value.min() for name, value in read_model(summary["folder"]).items() if "running_var" in name) > 0


def test_the_classes_learn_and_call_back(capsys):
    model = runpy.run_path(str(EXAMPLES / "classes.py"))["main"](free_port())
    assert model(torch.arange(49)).argmax(1).tolist() == list(range(1, 50))
    output = capsys.readouterr().out
    assert output.count(": loss ") == output.count("B of gradients") == 40


def test_the_documented_loop_and_its_job_learn_alike():
    job, loop = re.findall(r"```python\n(.*?)```", (ROOT / "docs" / "jobs.md").read_text(), re.S)[:2]
    Path("project.py").write_text(
        "import toy_job\n"
        "make_model, load_train, load_val = toy_job.job().model, toy_job.job().train, toy_job.job().val\n"
    )
    Path("job.py").write_text(job)
    declared = open_job("job.py").build({})
    summary = simulate("job.py", 1, epochs=3)
    plain = {}
    torch.manual_seed(0)
    exec(loop, plain)
    alone = declared.loss(plain["model"], declared.val().tensors).item()
    assert summary["validation"]["loss"] == pytest.approx(alone, rel=0.1)


@pytest.mark.parametrize("lora", [0, 4])
def test_fine_tuning_exports_what_the_libraries_load_back(lora):
    transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
    try:
        tokenizer = transformers.AutoTokenizer.from_pretrained(GPT2)
    except OSError:
        pytest.skip(f"cannot download {GPT2}")
    Path("text.txt").write_text(topics["assert"][:120] * 6, encoding="utf-8")
    args = {"text": "text.txt", "lora": lora, "context": 16, "batch_size": 2}
    summary = train(EXAMPLES / "finetune.py", 1, args=args, epochs=1 if lora else 0.3, val_batches=2)
    assert summary["validation"]["loss"] < summary["first_validation"]["loss"]
    folder = Path(summary["folder"])
    loader = peft.AutoPeftModelForCausalLM if lora else transformers.AutoModelForCausalLM
    model = loader.from_pretrained(folder / "pretrained")
    assert main(["export", str(folder)]) == 0
    torch.testing.assert_close(dict(model.state_dict()), torch.load(folder / "whole.pt"), rtol=0, atol=0)
    assert transformers.AutoTokenizer.from_pretrained(folder / "pretrained")("a test") == tokenizer("a test")
    if lora:
        assert summary["weights"] == 6 * 4 * (768 + 2304)
        assert summary["workers"]["w0"]["pull_bytes"] < 1.1 * 4 * summary["weights"]
    else:
        assert model.lm_head.weight is model.transformer.wte.weight
    shutil.rmtree(folder)  # over a gigabyte


def run_script(name, words, monkeypatch):
    """As a run's one worker. The script returns its measure of error from before and after training."""
    with Cluster(None) as cluster:
        monkeypatch.setenv("GRADWIRE_SERVER", str(cluster.server.address))
        errors = runpy.run_path(str(EXAMPLES / name))["main"](words.split())
        summary = cluster.finish()
    assert summary["status"] == "completed" and summary["loss"] > 0
    return *errors, summary


@pytest.mark.parametrize(
    ("name", "words", "samples"),
    [
        ("gpt.py", "--text text.txt", 320),
        ("gan.py", "--steps 250", 250 * 128),
        ("lightning_module.py", "--epochs 2", 8192),
    ],
)
def test_the_scripts_learn(name, words, samples, monkeypatch):
    if "lightning" in name:
        pytest.importorskip("lightning")
    Path("text.txt").write_bytes("".join(topics.values()).encode()[:22_800])
    before, after, summary = run_script(name, words, monkeypatch)
    assert after < 0.7 * before and summary["samples"] == samples


def test_the_trainer_script_saves_the_shared_adapter(monkeypatch):
    transformers, peft, _ = map(pytest.importorskip, ("transformers", "peft", "accelerate"))
    transformers.ByT5Tokenizer().save_pretrained("tiny")
    torch.manual_seed(0)
    config = transformers.GPT2Config(vocab_size=384, n_embd=32, n_layer=1, n_head=2, tokenizer_class="ByT5Tokenizer")
    transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
    Path("text.txt").write_text(topics["assert"][:120] * 6, encoding="utf-8")
    before, after, summary = run_script("trainer_lora.py", "--model tiny --text text.txt --steps 20", monkeypatch)
    assert after < before and summary["weights"] == 8 * (32 + 96)
    saved = peft.PeftModel.from_pretrained(transformers.GPT2LMHeadModel.from_pretrained("tiny"), "lora")
    torch.testing.assert_close(dict(saved.state_dict()), read_model(summary["folder"]), rtol=0, atol=0)
