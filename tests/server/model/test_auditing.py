"""When the server spends time on running a worker's batches again."""

from types import SimpleNamespace

from gradwire.core.plan import Plan
from gradwire.server.model.auditing import Auditor
from gradwire.server.model.requests import AddPush, Batch


def test_an_outsized_push_is_audited_unless_it_is_the_workers_first():
    tried = []
    auditor = Auditor(lambda batches, as_worker: tried.append(batches), weights=100)
    plan = Plan(mode="", payload="change", closing="deadline", up="none", down="none", local_steps=32)
    batches = [Batch(0, 0, 8, None, None, (2.3, 8.0))]
    request = AddPush(0, plan, None, memoryview(b""), 8, True, "fast", workers=3, batches=batches)
    push = SimpleNamespace(sender="fast", fragment=SimpleNamespace(index=1))
    auditor.check(request, push, is_outsized=True)
    assert tried == []
    auditor.check(request, push, is_outsized=True)
    assert tried == [batches]
