"""Plain single-process PyTorch, for the exact modes to be held against."""

import torch
from torch.utils.data import default_collate

from harness import read_model, train

# Settings under which each mode takes the steps of one process: (workers, batches in a step, settings).
EXACT_RUNS = {
    "sync": (2, 2, {}),
    "async": (1, 1, {"staleness": 0}),
    "local": (1, 1, {"local_steps": 3}),
}


def fixed_order(length):
    """A sampler, so that the test knows every batch."""
    return lambda epoch: torch.randperm(length, generator=torch.Generator().manual_seed(epoch)).tolist()


def cross_entropy(model, batch):
    return torch.nn.functional.cross_entropy(model(batch[0]), batch[1]), len(batch[1])


def train_alone(job, round_batches, epochs=1, loss=cross_entropy, factor=lambda before, after: 1.0):
    """Gradient accumulation over `round_batches` batches. `loss` returns the mean and its weight."""
    torch.manual_seed(0)
    model, dataset = job.model(), job.train()
    optimizer = job.optimizer(model)
    rates = [group["lr"] for group in optimizer.param_groups]
    sampler = job.sampler or (lambda epoch: range(len(dataset)))
    batches = [part.tolist() for e in range(epochs) for part in torch.tensor(sampler(e)).split(job.batch_size)]
    total, seen = sum(map(len, batches)), 0
    for start in range(0, len(batches), round_batches):
        group = batches[start : start + round_batches]
        collated = [(job.collate or default_collate)([dataset[i] for i in batch]) for batch in group]
        scored = [loss(model, job.transform(batch, True) if job.transform else batch) for batch in collated]
        model.zero_grad()
        (sum(mean * weight for mean, weight in scored) / sum(weight for _, weight in scored)).backward()
        if job.clip:
            torch.nn.utils.clip_grad_norm_(model.parameters(), job.clip)
        before, seen = seen, seen + sum(map(len, group))
        for options, rate in zip(optimizer.param_groups, rates, strict=True):
            options["lr"] = rate * factor(before / total, seen / total)
        optimizer.step()
    return model


def assert_same_weights(actual, expected, tolerance=1e-5):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=10 * tolerance, atol=tolerance)


def train_exactly(job, mode, worker_settings=None, **settings):
    """Run `job` in the form of `mode` that is exact. Returns the summary, and the batches in one of its steps."""
    workers, round_batches, exact = EXACT_RUNS[mode]
    return train(job, workers, worker_settings, mode=mode, up="none", down="none", **exact | settings), round_batches


def assert_equals_one_process(job, mode, worker_settings=None, alone=None, tolerance=1e-5, epochs=1, **reference):
    """`alone` is the job for the single process, where that must differ. Returns the run's summary."""
    summary, round_batches = train_exactly(job, mode, worker_settings, epochs=epochs)
    expected = train_alone(alone or job, round_batches, epochs, **reference)
    assert_same_weights(read_model(summary["folder"]), expected.state_dict(), tolerance)
    return summary
