"""`gradwire bench compression`: every codec on a job's real gradients and weight changes."""

from __future__ import annotations

import contextlib
import functools
import io
import itertools
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from gradwire.compression.codec import Shapes
from gradwire.compression.registry import decode, parse_codec
from gradwire.core.errors import UsageError
from gradwire.core.job.building import build_model
from gradwire.core.job.datasets import Data
from gradwire.core.job.source import JobSource
from gradwire.core.job.user_code import user_code
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.model.weights import Weights
from gradwire.core.optimizers.rates import scaled_rates
from gradwire.core.optimizers.stepper import Stepper
from gradwire.core.settings.declared import Settings
from gradwire.core.tensors.devices import pick_device
from gradwire.core.tensors.transfer import on_gpu
from gradwire.launch.processes.threads import cpu_threads
from gradwire.launch.serving import serve
from gradwire.server.data.feeder import DataShape, Feeder
from gradwire.worker.job.engine import TorchEngine

CODECS = (
    "none",
    "fp16",
    "bf16",
    "int8",
    "int4",
    "sign",
    "topk:0.1",
    "topk:0.03",
    "topk:0.01",
    "lowrank:4",
    "lowrank:1",
)
LOCAL_STEPS = 8
_WARM_STEPS = 24  # the first gradients of a fresh model are not typical
_REPEATS = 5

Row = dict[str, Any]


def measure_codecs(source: JobSource, settings: Settings) -> list[Row]:
    with cpu_threads(settings.threads or 1), on_gpu(pick_device(settings.device)):
        vectors, shapes = _real_vectors(source, settings)
        return [
            {"input": name, **_measure(spec, vector, shapes)} for name, vector in vectors.items() for spec in CODECS
        ]


def train_with_codecs(source: JobSource, chosen: Mapping[str, Any]) -> Iterator[Row]:
    """A real run for each codec, in both directions, with everything else the same."""
    if source.build(chosen.get("args", {})).val is None:
        raise UsageError("--train judges quality on held-out data, and the job has no val=")
    for spec in CODECS:
        fixed = {"mode": "local", "local_steps": LOCAL_STEPS, "up": spec, "down": spec, "log": "quiet"}
        with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stdout(io.StringIO()):
            summary = serve("run", source, {**chosen, **fixed, "out": str(Path(folder, "run"))})
        sent = sum(worker["model_bytes_up"] + worker["model_bytes_down"] for worker in summary["workers"].values())
        validation = summary["validation"]
        yield {"codec": spec, "model_bytes": sent, "loss": validation["loss"], "metrics": validation["metrics"]}


def _real_vectors(source: JobSource, settings: Settings) -> tuple[dict[str, Tensor], Shapes]:
    job, device = source.build(settings.args or {}), pick_device(settings.device)
    model = move_model(build_model(job, settings.seed), device)
    layout, data = Layout(model), Data(job, "train", settings.seed)
    weights = Weights(layout, device)
    stepper, engine = Stepper(job, model, weights), TorchEngine(job, weights, device, settings)
    feeder = Feeder(DataShape.of(job, data), settings.seed, epochs=None)
    refs = itertools.chain.from_iterable(feeder.take()[0] for _ in itertools.count())
    gradient, before = torch.zeros(layout.size, device=device), weights.read()
    for step, ref in enumerate(itertools.islice(refs, _WARM_STEPS + LOCAL_STEPS)):
        if step == _WARM_STEPS:
            before = weights.read()
        batch = ref.content if ref.indices is None else data.batch(ref.indices.tolist(), step)
        with user_code("a training step"):
            result = engine.compute(batch, ref.samples, step)
            for piece, found in zip(layout.split(gradient), result.gradients, strict=True):
                piece.zero_() if found is None else piece.copy_(found.to_dense())
            stepper.step(result.gradients, functools.partial(scaled_rates, factor=min(1.0, (step + 1) / _WARM_STEPS)))
    return {"gradient": gradient, f"change over {LOCAL_STEPS} steps": weights.read() - before}, layout.shapes


def _measure(spec: str, vector: Tensor, shapes: Shapes) -> Row:
    codec, target = parse_codec(spec), torch.zeros_like(vector)
    payload = codec.encode(vector, shapes)
    error = float((decode(payload, shapes).dense() - vector.cpu()).norm()) / (float(vector.norm()) or 1.0)
    encoding = _best_seconds(lambda: codec.encode(vector, shapes), vector)
    decoding = _best_seconds(lambda: decode(payload, shapes).add_to(target), target)
    return {
        "codec": spec,
        "bytes": len(payload),
        "ratio_to_fp32": vector.nbytes / len(payload),
        "relative_error": error,
        "encode_bytes_per_second": vector.nbytes / encoding,
        "decode_bytes_per_second": vector.nbytes / decoding,
        # Below this rate, the time saved on the link is more than the time spent on the codec.
        "pays_below_bytes_per_second": max(0, vector.nbytes - len(payload)) / (encoding + decoding),
    }


def _best_seconds(task: Callable[[], object], written: Tensor) -> float:
    times = []
    for _ in range(_REPEATS):
        began = time.perf_counter()
        task()
        written[0].item()  # waits for the device
        times.append(time.perf_counter() - began)
    return min(times)
