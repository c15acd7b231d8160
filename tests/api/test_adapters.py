"""PEFT's adapters, on bases that are quantised or offloaded too, with the real libraries."""

import sys
from pathlib import Path

import pytest
import torch
from group_script import DEVICE

import gradwire
from gradwire.cli.main import main
from gradwire.core.errors import JobDiffersError, UsageError
from gradwire.core.model import base
from gradwire.core.model.layout import Layout
from gradwire.simulation.run import ADDRESS
from gradwire.simulation.scheduler import sleep
from harness import TESTS, Cluster, on_loopback, read_model, torchrun_words
from loops import EXACT, findings
from reference import assert_same_weights
from simulated import STEP, simulate, simulation

transformers, peft = pytest.importorskip("transformers"), pytest.importorskip("peft")
ROWS = (torch.arange(12) + torch.arange(48)[:, None]) % 16
PLACE = 0 if DEVICE == "cuda" else "cpu"
ON_DISK = {"model.layers.0": "disk", "model.layers.1": PLACE, "model.embed_tokens": PLACE}
ON_DISK |= dict.fromkeys(["lm_head", "model.norm", "model.rotary_emb"], PLACE)


@pytest.fixture(autouse=True)
def bases():
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.Qwen2Config(vocab_size=32, num_hidden_layers=2, tie_word_embeddings=True, **sizes)
    for seed, name in enumerate(["qwen", "other"]):
        torch.manual_seed(seed)
        model = transformers.Qwen2ForCausalLM(config)
        for bias in (each for name, each in model.named_parameters() if name.endswith("bias")):
            bias.data.normal_(std=0.1)
        model.save_pretrained(name)


def load(form="float32", name="qwen"):
    options = {"dtype": getattr(torch, form, torch.float32), "device_map": DEVICE}
    if form in ("4 bits", "8 bits"):
        pytest.importorskip("bitsandbytes")
        bits = {f"load_in_{form[0]}bit": True, "bnb_4bit_compute_dtype": torch.bfloat16, "bnb_4bit_quant_type": "nf4"}
        options |= {"quantization_config": transformers.BitsAndBytesConfig(**bits)}
    elif form == "torchao":
        config = pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig()
        options |= {"quantization_config": transformers.TorchAoConfig(config)}
    elif form == "offloaded":
        options |= {"device_map": ON_DISK, "offload_folder": "offloaded"}
    return transformers.AutoModelForCausalLM.from_pretrained(name, **options)


def lora(**options):
    return peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "v_proj"], layers_to_transform=1, **options)


@torch.no_grad()
def score(model):
    rows = ROWS[:16].to(DEVICE)
    return model.eval()(rows, labels=rows).loss.item()


def script(model):
    """Its last epoch unlearns, so the best is not the last."""
    optimizer = torch.optim.AdamW([each for each in model.parameters() if each.requires_grad], 0.01, (0.0, 0.99))
    with gradwire.join(model, optimizer, server=ADDRESS) as run:
        for sign in (1, 1, -1):
            for batch in run.batches(ROWS.to(DEVICE), 4):
                sleep(STEP), optimizer.zero_grad(), (sign * model.train()(batch, labels=batch).loss).backward()
                optimizer.step()
            run.report_validation(score(model))
    return score(model)


def run_copies(*models, **settings):
    with simulation(None, **{"min_workers": len(models), "out": "run", **EXACT, **settings}) as running:
        copies = []
        for number, model in enumerate(models):
            copies.append(running.spawn(f"w{number}", lambda model=model: script(model)))
            running.run_until(lambda: running.server.has_model)
        return running.finish(), [each.outcome for each in copies], running


def with_unfrozen_norm():
    model = peft.get_peft_model(load(), lora())
    model.base_model.model.model.norm.requires_grad_(True)
    return model


def with_frozen_half():
    model = peft.get_peft_model(load(), lora())
    for name, weight in model.named_parameters():
        weight.requires_grad_("lora_B" in name)
    return model


def with_transformers_own():
    (model := load()).add_adapter(lora())
    return model


KINDS = {
    "lora": lambda: peft.get_peft_model(load(), lora()),
    "dora, with a whole layer": lambda: peft.get_peft_model(
        load(), lora(use_dora=True, modules_to_save=["model.norm"])
    ),
    "pissa": lambda: peft.get_peft_model(load(), lora(init_lora_weights="pissa")),
    "prompt": lambda: peft.get_peft_model(load(), peft.PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4)),
    "unfrozen norm": with_unfrozen_norm,
    "frozen half": with_frozen_half,
    "transformers' own": with_transformers_own,
}


@pytest.mark.parametrize(("kind", "most_sent"), [*((kind, 0) for kind in KINDS), ("lora", 10**7)])
def test_peft_opens_the_last_and_the_best_adapter_with_the_runs_scores(kind, most_sent, monkeypatch):
    monkeypatch.setattr(base, "MOST_SENT_BYTES", most_sent)
    summary, (copy,), _ = run_copies(KINDS[kind]())
    last, best = copy.result(), summary["best_validation"]["loss"]
    assert best < last - 1e-3
    for folder, expected in (("run/adapter", last), ("run/adapter/best", best)):
        assert score(peft.PeftModel.from_pretrained(load(), folder)) == pytest.approx(expected, abs=1e-5)
    assert main(["export", "run", "--best"]) == 0
    (model := KINDS[kind]()).load_state_dict(torch.load("run/best-whole.pt"))
    assert score(model) == pytest.approx(best, abs=1e-5)
    assert main(["export", "run", "--merge"]) == (2 if kind == "prompt" else 0)
    assert kind == "prompt" or score(load(name="run/merged")) == pytest.approx(last, abs=1e-4)
    assert main(["export", "run", "--merge", "--base", "other", "--out", "no"]) == 2 and not Path("no").exists()


@pytest.mark.parametrize(
    "forms",
    [
        ("4 bits", "bfloat16", "float16", "8 bits"),
        ("float32", "4 bits", "torchao"),
        ("offloaded", "torchao", "offloaded"),
    ],
)
def test_friends_hold_the_base_as_they_can(forms):
    models = [peft.get_peft_model(load(form), lora()) for form in forms]
    untrained = score(models[0])  # which makes bitsandbytes repack 4 bits, on some processors
    summary, copies, running = run_copies(*models)
    assert (summary["status"], summary["samples"]) == ("completed", 144)
    assert all(worker["samples"] for worker in summary["workers"].values())
    assert sum(event.get("state") == "joining" for event in running.events) == len(forms)
    assert len(findings(summary, "precision")) == sum(form != forms[0] for form in forms)
    assert summary["best_validation"]["loss"] < untrained - 0.01
    for form, copy in zip(forms, copies, strict=True):
        loaded = peft.PeftModel.from_pretrained(load(form.replace("offloaded", "float32")), "run/adapter")
        assert score(loaded) == pytest.approx(copy.result(), abs=2e-3)
    assert forms[0] == "float32" or all("lora_" in name for name in read_model("run"))
    assert main(["export", "run", "--merge"]) == 0


@pytest.mark.parametrize("form", ["4 bits", "8 bits", "torchao"])
def test_another_base_is_refused_in_any_form(form):
    other = load()
    other.model.layers[0].mlp.up_proj.weight.data.normal_(std=0.02)
    other.save_pretrained("other")
    models = [peft.get_peft_model(load(form, name), lora()) for name in ("qwen", "other")]
    _, (_, refused), _ = run_copies(*models, min_workers=1)
    assert isinstance(refused.exception(), JobDiffersError)
    assert "layers.0.mlp.up_proj.weight has other values." in str(refused.exception())


@pytest.mark.parametrize(("start", "is_accepted"), [("pissa", True), (True, False)])
def test_only_a_decomposed_base_may_differ_in_its_last_digits(start, is_accepted, monkeypatch):
    """As it does between a GPU and a CPU. Without a decomposition, that difference is a merged fine-tune."""
    monkeypatch.setattr(base, "MOST_SENT_BYTES", 0)
    models = [peft.get_peft_model(load(), lora(init_lora_weights=start)) for _ in range(2)]
    weight = models[1].base_model.model.model.layers[1].self_attn.v_proj.base_layer.weight
    weight.data.mul_(1 + 0.002 * torch.randn_like(weight))
    _, (_, second), _ = run_copies(*models, min_workers=1)
    assert second.exception() is None if is_accepted else isinstance(second.exception(), JobDiffersError)


def test_a_job_on_four_bits_validates_and_writes_its_adapter():
    def job_of(form):
        return gradwire.Job(
            model=lambda: peft.get_peft_model(load(form), lora()),
            train=lambda: [{"input_ids": row, "labels": row} for row in ROWS],
            val=lambda: [{"input_ids": row, "labels": row} for row in ROWS[:16]],
            optimizer=lambda model: torch.optim.AdamW(model.parameters(), 0.01),
            batch_size=16,
        )

    summary = simulate(job_of("4 bits"), 2, epochs=4, out="run")
    assert summary["validation"]["loss"] < summary["first_validation"]["loss"]
    loaded = peft.PeftModel.from_pretrained(load("4 bits"), "run/adapter")
    assert score(loaded) == pytest.approx(summary["validation"]["loss"], abs=2e-3)
    assert all("lora_" in name for name in read_model("run"))


def test_an_adapter_on_an_offloaded_layer_is_named():
    with pytest.raises(UsageError, match=r"layers\.0.*lora_A.* is offloaded"):
        Layout(peft.get_peft_model(load("offloaded"), peft.LoraConfig(target_modules=["q_proj"])))


@pytest.mark.skipif(DEVICE != "cuda", reason="Trainer shards only on an accelerator")
@pytest.mark.parametrize(
    ("group", "single"),
    [("fsdp", "plain"), ("fsdp+lora", "lora"), ("fsdp+lora+mixed", "lora+4bit"), ("lora+4bit", "lora")],
)
def test_a_trainer_on_two_ranks_trains_with_one_on_a_single_gpu(shell, group, single):
    with Cluster(None, min_workers=2, out="run", **EXACT) as cluster:
        copies = {"two": (torchrun_words(2), group), "one": ([sys.executable], single)}
        started = [
            shell.run(
                [*starter, TESTS / "trainer_script.py", name, "qwen", way, cluster.server.address], env=on_loopback()
            )
            for name, (starter, way) in copies.items()
        ]
        for command in started:
            command.finish()
        summary = cluster.finish()
    assert (summary["status"], summary["samples"]) == ("completed", 3 * 96)
    assert all(worker["samples"] for worker in summary["workers"].values())
    saved, ended = read_model("run"), [torch.load(f"{name}.pt") for name in ("two-0", "two-1", "one-0")]
    for each in ended:
        assert_same_weights(each["state"], {name: saved[name] for name in each["state"]}, tolerance=0)
    if "lora" in single:
        reloaded = score(peft.PeftModel.from_pretrained(load(), "run/adapter"))
        assert reloaded < score(load()) - 0.01
        assert all(each["loss"] == pytest.approx(reloaded, abs=0.02) for each in ended)
