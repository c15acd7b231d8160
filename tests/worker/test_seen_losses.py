"""The loss that a worker sees by itself in a loop that reports none."""

import contextlib
import math

import pytest
import torch
from torch import nn
from torch.autograd import grad
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import gradwire
from gradwire.server.control.work.loops import Loops
from gradwire.worker.script.watching.losses import SeenLosses
from harness import PATIENCE, Cluster, in_thread
from loops import where

INPUTS, TARGETS = torch.randn(2, 8, 4, generator=torch.Generator().manual_seed(0))


def network():
    model, lots = nn.Sequential(nn.Linear(4, 4), nn.Tanh(), nn.Linear(4, 4)), torch.Generator().manual_seed(0)
    for parameter in model.parameters():
        parameter.data.normal_(std=0.5, generator=lots)
    return model


def errors(model, inputs=INPUTS):
    return (model(inputs) - TARGETS).square().mean(1)


def plain(model, optimizer):
    errors(model).mean().backward()
    optimizer.step()


def accumulated(model, optimizer):
    for part in range(4):
        (errors(model).chunk(4)[part].mean() / 4).backward()
    optimizer.step()


def scaled(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    scaler.scale(errors(model).mean()).backward()
    scaler.step(optimizer)
    scaler.update()


def scaled_after_a_skipped_step(model, optimizer):
    scaler = torch.amp.GradScaler("cpu")
    for factor in (1e36, 1):
        optimizer.zero_grad()
        scaler.scale(factor * errors(model).mean()).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
    assert scaler.get_scale() == 2**15


def with_a_closure(model, optimizer):
    def closure():
        optimizer.zero_grad(set_to_none=False)
        (loss := errors(model).mean()).backward()
        return loss

    optimizer.step(closure)


def by_sample(model, optimizer):
    errors(model).backward(torch.full((8,), 1 / 8))
    optimizer.step()


def several_roots(model, optimizer):
    torch.autograd.backward([part.sum() / 8 for part in errors(model).chunk(2)])
    optimizer.step()


def in_two_stages(model, optimizer):
    outputs = model(INPUTS)
    (cut := outputs.detach().requires_grad_()).sub(TARGETS).square().mean().backward()
    outputs.backward(cut.grad)
    optimizer.step()


def without_backward(model, optimizer):
    for parameter, gradient in zip(model.parameters(), grad(errors(model).mean(), model.parameters()), strict=True):
        parameter.grad = gradient
    optimizer.step()


def after_attacks(model, optimizer):
    inputs = INPUTS.clone().requires_grad_()
    grad(errors(model, inputs).sum(), inputs)
    errors(model, inputs).sum().backward()
    optimizer.zero_grad()
    plain(model, optimizer)


def after_an_inner_gradient(model, optimizer):
    grad(errors(model).sum(), model.parameters(), create_graph=True)
    plain(model, optimizer)


def beside_another_model(model, optimizer):
    errors(model).mean().backward()
    errors(network()).sum().backward()
    optimizer.step()


def after_a_failed_pass(model, optimizer):
    (loss := errors(model).sum()).register_hook(lambda _: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        loss.backward()
    plain(model, optimizer)


def checkpointed(model, optimizer):
    checkpoint(errors, model, INPUTS.clone().requires_grad_(), use_reentrant=True).mean().backward()
    optimizer.step()


def changed_afterwards(model, optimizer):
    (loss := errors(model).mean()).backward()
    loss.detach().zero_()
    optimizer.step()


def maximized(model, optimizer):
    (-errors(model).mean()).backward()
    optimizer.step()


def with_negated_gradients(model, optimizer):
    (-errors(model).mean()).backward()
    for parameter in model.parameters():
        parameter.grad.data.neg_()
    optimizer.step()


def with_one_gradient_negated(model, optimizer):
    """As for a Lagrange multiplier."""
    errors(model).mean().backward()
    model[2].bias.grad.neg_()
    optimizer.step()


def sgd(parameters):
    return torch.optim.SGD(parameters, lr=0.1)


def followed(optimizer, seen):
    optimizer.register_step_pre_hook(torch.compiler.disable(lambda *_: seen.before_step()))
    optimizer.register_step_post_hook(torch.compiler.disable(lambda *_: seen.after_step(optimizer)))
    return optimizer


def watched(step, make_optimizer=sgd):
    """What was seen of each step, and the loss before it."""
    model, pairs = network(), []
    optimizer = followed(make_optimizer(model.parameters()), seen := SeenLosses(model.parameters))
    with seen.watching():
        for _ in range(3):
            wanted = errors(model).mean().detach()
            optimizer.zero_grad()
            step(model, optimizer)
            pairs.append((seen.take(), wanted))
    return pairs


STEPS = [
    plain,
    accumulated,
    scaled,
    scaled_after_a_skipped_step,
    with_a_closure,
    by_sample,
    several_roots,
    in_two_stages,
    without_backward,
    after_attacks,
    after_an_inner_gradient,
    beside_another_model,
    after_a_failed_pass,
    checkpointed,
    changed_afterwards,
    with_negated_gradients,
    with_one_gradient_negated,
]


@pytest.mark.parametrize(
    ("step", "make_optimizer"),
    [
        *((step, sgd) for step in STEPS),
        (scaled, lambda parameters: torch.optim.Adam(parameters, fused=True)),
        (with_a_closure, lambda parameters: torch.optim.LBFGS(parameters, max_iter=3)),
        (maximized, lambda parameters: torch.optim.Adam(parameters, maximize=True)),
    ],
)
def test_the_loss_seen_is_the_one_that_the_step_lowers(step, make_optimizer):
    for seen, wanted in watched(step, make_optimizer):
        torch.testing.assert_close(seen, wanted)


def test_a_compiled_step_is_seen_and_not_compiled_again():
    graphs = []

    def backend(graph, _):
        graphs.append(graph)
        return graph

    def counted(model, optimizer):
        compiled(model, optimizer)
        counts.append(len(graphs))

    compiled, counts = torch.compile(plain, backend=backend), []
    for seen, wanted in watched(counted):
        torch.testing.assert_close(seen, wanted)
    assert 0 < counts[1] == counts[2]


def test_the_losses_of_two_optimizers_add_up():
    models = nn.ModuleList([network(), network()])
    optimizers, seen = [sgd(model.parameters()) for model in models], SeenLosses(models.parameters)
    wanted = 3 * errors(models[0]).mean().detach()
    with seen.watching():
        for passes, model, optimizer in zip((2, 1), models, optimizers, strict=True):
            models.zero_grad()
            for _ in range(passes):
                errors(model).mean().backward()
            followed(optimizer, seen).step()
    torch.testing.assert_close(seen.take(), wanted)
    assert seen.take() is None


def test_a_gradient_that_comes_from_elsewhere_is_no_loss():
    def step(model, optimizer):
        model(INPUTS).backward(TARGETS)
        optimizer.step()

    assert all(math.isnan(seen) for seen, _ in watched(step))


def test_another_threads_passes_are_not_seen():
    def step(model, optimizer):
        in_thread(lambda: errors(model).mean().backward()).result(PATIENCE)
        optimizer.step()

    assert [seen for seen, _ in watched(step)] == [None] * 3


@pytest.mark.parametrize("step", [accumulated, by_sample, in_two_stages, without_backward])
def test_no_value_is_read(step):
    reads = []

    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, operation, types, arguments=(), keywords=None):
            reads.append(torch.Tag.data_dependent_output in operation.tags)
            return operation(*arguments, **keywords or {})

    with Counting():
        watched(step)
    assert reads and not any(reads)


def test_torch_is_left_as_it_was_found_when_the_last_loop_ends():
    def state():
        return dict(vars(torch.autograd)), dict(vars(torch.amp.GradScaler))

    model = network()
    seen, first, found = SeenLosses(model.parameters), contextlib.ExitStack(), state()
    first.enter_context(SeenLosses(list).watching())
    with pytest.raises(KeyError), seen.watching():
        first.close()
        plain(model, followed(sgd(model.parameters()), seen))
        raise KeyError
    assert seen.take() > 0 and state() == found


@pytest.fixture
def heard(monkeypatch):
    """The losses that reach the server."""
    losses, note_step = [], Loops.note_step

    def note(*given):
        losses.extend([given[-1].loss] if given[-1].weight else [])
        note_step(*given)

    monkeypatch.setattr(Loops, "note_step", note)
    return losses


def test_the_server_hears_the_loss_that_is_seen_until_the_loop_reports_one(heard):
    model, wanted = network(), []
    optimizer = sgd(model.parameters())
    with Cluster(None) as cluster:
        with gradwire.join(model, optimizer, log="quiet", **where(cluster)) as run:
            for step in range(6):
                wanted.append(errors(model).mean().item())
                run.report(7.0) if step == 3 else run.report(other=1.0)
                optimizer.zero_grad()
                accumulated(model, optimizer)
        cluster.finish()
    assert heard == pytest.approx([*wanted[:3], 7.0], rel=1e-5)


def test_under_accelerate_the_server_hears_the_mean_over_the_accumulated_batches(heard):
    accelerate = pytest.importorskip("accelerate")
    accelerator, model, wanted = accelerate.Accelerator(cpu=True, gradient_accumulation_steps=2), network(), []
    model, optimizer = accelerator.prepare(model, sgd(model.parameters()))
    with Cluster(None) as cluster:
        with gradwire.join(model, optimizer, log="quiet", **where(cluster)):
            for _ in range(3):
                wanted.append(errors(model).mean().item())
                for half in range(2):
                    with accelerator.accumulate(model):
                        accelerator.backward(errors(model).chunk(2)[half].mean())
                        optimizer.step()
                        optimizer.zero_grad()
        cluster.finish()
    assert heard == pytest.approx(wanted, rel=1e-5)
