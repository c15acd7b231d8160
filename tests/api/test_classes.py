import _thread
import copy
import inspect
import re
import signal
import socket
import threading
from pathlib import Path

import pytest
import torch
from torch import nn

import gradwire
import toy_job
from gradwire import CentralServer, GradwireError, TrainingNode
from harness import PATIENCE, Cluster, free_port, in_thread, read_events, read_model, wait_until
from reference import assert_same_weights, fixed_order, train_alone

POINTS = toy_job.points(64, 1)


def make_model():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 4))


def make_server(model=None, dataset=POINTS, **keywords):
    return CentralServer(make_model() if model is None else model, dataset, **{"port": free_port()} | keywords)


def run_together(server, *nodes, callbacks=()):
    training = [in_thread(node.train, *callbacks) for node in nodes or [TrainingNode(server.model, server.address)]]
    summary = in_thread(server.start).result(PATIENCE)
    for finished in training:
        assert finished.result(PATIENCE) is None
    return summary


def written(function):
    parameters = inspect.signature(function).parameters.values()
    return str(inspect.Signature([parameter.replace(annotation=parameter.empty) for parameter in parameters]))


def test_the_public_surface():
    assert written(CentralServer) == (
        "(model, dataset, batch_size=16, ip='localhost', port=5555, checkpoint_dir='checkpoints', "
        "checkpoint_interval=5, secure=False, *, optimizer=None, val=None, token=None, insecure=False, **settings)"
    )
    assert written(TrainingNode) == (
        "(model, server_address=('localhost', 5555), secure=False, collect_metrics=False, compress_gradients=False, "
        "*, loss=None, transform=None, device=None, token=None, **settings)"
    )
    assert written(TrainingNode.train) == "(self, loss_callback=None, network_callback=None)"
    assert written(gradwire.Job) == (
        "(*, model, train, val=None, loss=None, optimizer=None, schedule='constant', batch_size=32, warmup=0.0, "
        "clip=None, drop_last=False, collate=None, sampler=None, transform=None, metrics=None, callbacks=(), "
        "static=False, export=None, evaluate=None, after_step=None)"
    )
    assert written(gradwire.run) == "(job, **settings)"
    assert written(gradwire.serve) == written(gradwire.work) == "(job=None, **settings)"
    public = [sorted(name for name in vars(kind) if name[0] != "_") for kind in (CentralServer, TrainingNode)]
    assert public == [["address", "running", "start", "stop", "token"], ["stop", "train"]]


def two_groups(model):
    return torch.optim.AdamW([{"params": model[0].parameters(), "lr": 0.02}, {"params": model[2].parameters()}], 0.005)


@pytest.mark.parametrize(
    ("nodes", "settings"), [(2, {}), (1, {"mode": "async", "staleness": 0}), (1, {"mode": "local", "local_steps": 2})]
)
@pytest.mark.parametrize("share", [lambda model: model, copy.deepcopy])
def test_the_model_is_trained_in_place_as_one_process_would(nodes, settings, share, capsys):
    model, recipe = make_model(), {"sampler": fixed_order(64), "clip": 0.3, "batch_size": 40}
    server = make_server(
        model, optimizer=two_groups(model), val=POINTS, epochs=3, min_workers=nodes, down="none", **recipe, **settings
    )
    summary = run_together(server, *(TrainingNode(share(model), server.address) for _ in range(nodes)))
    job = gradwire.Job(model=make_model, train=lambda: POINTS, optimizer=two_groups, **recipe)
    assert_same_weights(model.state_dict(), train_alone(job, nodes, epochs=3).state_dict())
    assert_same_weights(model.state_dict(), read_model(summary["folder"]), tolerance=0)
    assert model.training
    assert capsys.readouterr().out == ""


@pytest.mark.parametrize("stop", [CentralServer.stop, lambda server: setattr(server, "running", False)])
def test_it_trains_epoch_after_epoch_until_stopped_and_frees_its_port(stop):
    server, ids = make_server(batch_size=5), []

    def on_loss(loss, batch_id, /):
        assert type(loss) is float
        ids.append(batch_id)
        if batch_id == "2_batch12":
            assert server.running
            stop(server)

    summary = run_together(server, callbacks=[on_loss])
    assert ids[:39] == [f"{epoch}_batch{index}" for epoch in range(3) for index in range(13)]
    assert (summary["status"], server.running) == ("stopped", False)
    socket.create_server(server.address).close()


def test_nodes_with_and_without_compression_share_a_run_and_report_their_traffic():
    server, calls = make_server(epochs=5, min_workers=2, up="none"), {"plain": [], "small": []}
    nodes = {
        name: TrainingNode(server.model, server.address, False, True, name == "small", name=name) for name in calls
    }
    training = [in_thread(nodes[name].train, None, lambda *a, name=name: calls[name].append(a)) for name in calls]
    summary = server.start()
    for finished in training:
        finished.result(PATIENCE)
    for name, ratio in (("plain", 1), ("small", 4)):
        sent, received, compressing, network, original, compressed = map(sum, zip(*calls[name], strict=True))
        worker = summary["workers"][name]
        assert len(calls[name]) == worker["batches"] > 0
        assert original == 4 * 1348 * worker["pushes"]
        assert original / compressed == pytest.approx(ratio, rel=0.1)
        assert compressed < worker["model_bytes_up"] < sent
        assert min(compressing, network, received - worker["model_bytes_down"]) > 0
        assert calls[name][0][4] > 0


def test_the_network_callback_needs_collect_metrics():
    calls = []
    assert run_together(make_server(epochs=1), callbacks=[None, lambda *a: calls.append(a)])["samples"] == 64
    assert not calls


@pytest.mark.parametrize("loss", [None, nn.CrossEntropyLoss()])
@pytest.mark.parametrize("with_mask", [False, True])
def test_token_dicts_for_a_plain_module(with_mask, loss):
    ids = torch.arange(60).view(12, 5) % 7
    mask = {"attention_mask": torch.ones(5)} if with_mask else {}
    model = nn.Sequential(nn.Embedding(7, 7))
    items = [{"input_ids": row, "labels": (row + 1) % 7, **mask} for row in ids]
    server = make_server(model, items, optimizer=lambda m: torch.optim.Adam(m.parameters(), 0.5), epochs=12)
    run_together(server, TrainingNode(model, server.address, loss=loss, device=torch.device("cpu")))
    assert torch.equal(model(ids).argmax(-1), (ids + 1) % 7)


def test_a_stop_before_the_start_counts_and_one_after_the_end_does_not():
    server = make_server(epochs=1)
    server.stop()
    assert server.start()["status"] == "stopped"
    server.stop()
    assert run_together(server)["status"] == "completed"
    node = TrainingNode(server.model, server.address)
    node.stop()
    assert in_thread(node.train).result(PATIENCE) is None


def test_each_start_has_its_own_folder_and_goes_on_from_the_models_weights():
    model = make_model()
    server = make_server(model, optimizer=two_groups(model), val=POINTS, epochs=1)
    first = run_together(server)
    saved = Path(first["folder"], "model.pt").read_bytes()
    second, third = run_together(server), run_together(make_server(epochs=1, port=server.address[1]))
    assert [Path(summary["folder"]) for summary in (first, second, third)] == [
        Path("checkpoints", f"run-{number}") for number in (1, 2, 3)
    ]
    assert second["first_validation"]["loss"] == pytest.approx(first["validation"]["loss"])
    assert Path(first["folder"], "model.pt").read_bytes() == saved


def test_resume_goes_on_with_the_latest_run():
    run_together(make_server(epochs=1, down="none"))
    resumed, unbroken = make_server(epochs=2, resume=True), make_server(epochs=2, down="none")
    assert run_together(resumed)["attempts"] == 2
    run_together(unbroken)
    assert_same_weights(resumed.model.state_dict(), unbroken.model.state_dict())


def test_checkpoints_come_at_an_interval_in_minutes():
    server = make_server(checkpoint_interval=0.001, callbacks=[lambda e: e["event"] == "checkpoint" and server.stop()])
    summary = run_together(server)
    assert summary["settings"]["checkpoint_every"] == pytest.approx(0.06)
    assert len(read_events(summary["folder"], "checkpoint")) >= 2


def test_a_second_start_and_a_taken_port_are_refused_while_it_runs():
    server = make_server(port=0)
    serving = in_thread(server.start)
    wait_until(lambda: server.running)
    with pytest.raises(GradwireError, match="already running"):
        server.start()
    with pytest.raises(GradwireError, match=str(server.address[1])):
        make_server(port=server.address[1]).start()
    server.stop()
    assert serving.result(PATIENCE)["samples"] == 0
    assert [path.name for path in Path("checkpoints").iterdir()] == ["run-1"]


def test_an_interrupt_saves_the_run_and_leaves_the_process_as_it_was():
    if threading.current_thread() is not threading.main_thread():
        pytest.skip("only the main thread is interrupted")
    server, handler = make_server(threads=2), signal.signal(signal.SIGINT, signal.default_int_handler)
    node = TrainingNode(server.model, server.address, threads=3)
    training = in_thread(node.train, lambda loss, batch_id: batch_id == "1_batch0" and _thread.interrupt_main())
    with pytest.raises(KeyboardInterrupt):
        server.start()
    training.result(PATIENCE)
    assert signal.signal(signal.SIGINT, handler) is signal.default_int_handler
    assert list(Path("checkpoints/run-1/checkpoints").glob("round-*"))
    assert not torch.equal(server.model[0].weight, make_model()[0].weight)
    assert torch.get_num_threads() == in_thread(torch.get_num_threads).result(PATIENCE) == 1


def test_an_error_in_a_callback_reaches_the_caller_and_the_run_goes_on():
    server = make_server(epochs=1)
    serving = in_thread(server.start)
    with pytest.raises(ZeroDivisionError):
        TrainingNode(server.model, server.address).train(lambda loss, batch_id: 1 / 0)
    TrainingNode(server.model, server.address).train()
    assert serving.result(PATIENCE)["samples"] == 64


def test_secure_on_both_sides_needs_no_token_on_one_machine_and_keeps_others_out():
    port = free_port()
    node = TrainingNode(make_model(), ("localhost", port), secure=True)
    server = make_server(port=port, secure=True, epochs=1, min_workers=2)
    serving = in_thread(server.start)
    with pytest.raises(GradwireError, match="needs a token"):
        in_thread(TrainingNode(server.model, server.address).train).result(PATIENCE)
    training = in_thread(node.train)
    TrainingNode(server.model, f"tcp://localhost:{port}", token=server.token).train()
    assert serving.result(PATIENCE)["samples"] == 64
    training.result(PATIENCE)


def test_a_node_refuses_another_model_and_a_server_with_a_job_file():
    server = make_server()
    serving = in_thread(server.start)
    with pytest.raises(GradwireError, match="model differs from the server's"):
        TrainingNode(nn.Linear(16, 4), server.address).train()
    server.stop()
    serving.result(PATIENCE)
    with Cluster(toy_job.job()) as cluster, pytest.raises(GradwireError, match="not a CentralServer"):
        TrainingNode(toy_job.job().model(), str(cluster.server.address)).train()


class OwnOptimizer(torch.optim.SGD):
    pass


@pytest.mark.parametrize(
    ("attempt", "complaint"),
    [
        (lambda: make_server(ip="0.0.0.0"), "pass secure=True"),
        (lambda: make_server(secure=True, insecure=True), "contradict"),
        (lambda: make_server(epocs=1), "did you mean 'epochs'"),
        (lambda: make_server(out="x"), "use checkpoint_dir"),
        (lambda: make_server(checkpoint_interval=0), "minutes above 0"),
        (lambda: make_server(make_model), "must be a torch.nn.Module"),
        (lambda: make_server(schedule="cosine").start(), "give epochs or max_time"),
        (lambda: make_server(dataset=[]).start(), "is empty"),
        (lambda: make_server(mode="local", optimizer=lambda m: OwnOptimizer(m.parameters())).start(), "OwnOptimizer"),
        (lambda: TrainingNode(make_model(), ("192.0.2.1", 5555), secure=True), "needs the server's token"),
        (lambda: TrainingNode(make_model(), local_data=True), "no dataset of its own"),
    ],
)
def test_mistakes_are_named(attempt, complaint):
    with pytest.raises(GradwireError, match=re.escape(complaint)):
        attempt()
    assert not list(Path().glob("checkpoints/*"))
