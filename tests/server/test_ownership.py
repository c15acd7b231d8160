"""Each state of the server has one writer: its own class, or the one file that a shared record names."""

import ast
import collections

from harness import ROOT

# The records that several files read, by the names under which they are written.
WRITERS = {
    "membership": {"status"},
    "leasing": {"leases"},
    "pushes": {"pushes", "counts"},
    "downlink": {"cursor"},
    "levelling": {"level", "own"},
    "loops": {"loop"},
    "datasets": {"data"},
    "sites": {"site"},
    "connections": {"event", "network"},
    "aggregator": {"run", "work", "worker", "_worker", "_evidence"},
    "trend": {"run", "health"},
    "bottleneck": {"run", "health"},
}
NOT_OURS = {"data", "grad", "__cause__"}


def fields_declared_in(tree):
    classes = [node for node in ast.walk(tree) if isinstance(node, ast.ClassDef)]
    annotated = {each.target.id for node in classes for each in node.body if isinstance(each, ast.AnnAssign)}
    return annotated | {node.attr for node in writes_in(tree) if ast.unparse(node.value) == "self"}


def writes_in(tree):
    return [node for node in ast.walk(tree) if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store)]


def test_no_file_writes_the_fields_of_anothers_classes():
    writers = collections.defaultdict(set)
    for path in (ROOT / "server").rglob("*.py"):
        tree = ast.parse(path.read_text(encoding="utf-8"))
        own = fields_declared_in(tree) | NOT_OURS
        for node in (node for node in writes_in(tree) if ast.unparse(node.value) != "self" and node.attr not in own):
            record = ast.unparse(node.value).partition("(")[0].rpartition(".")[2]
            assert record in WRITERS.get(path.stem, ()), f"{path.name} writes {ast.unparse(node)}"
            writers[record, node.attr].add(path.stem)
    assert max(map(len, writers.values())) == 1
    assert set().union(*writers.values()) == WRITERS.keys()
