"""How much of a faulty worker's work is done again."""

from unittest.mock import Mock

import numpy as np
import pytest

from gradwire.server.control.work.redoing import Redoing
from gradwire.server.data.ledger import BatchRef


@pytest.mark.parametrize(
    ("kind", "redone"),
    [({"indices": np.arange(4)}, 100), ({"epoch_steps": 500}, 100), ({"content": [1, 2, 3, 4]}, 32)],
    ids=["a job's dataset", "a script's loader", "a stream, whose batches take memory"],
)
def test_its_batches_are_reopened(kind, redone):
    ledger, worker = Mock(whole_epochs=0), Mock()
    redoing = Redoing(ledger, Mock())
    for number in range(100):
        redoing.note_done(worker, BatchRef(number, 0, number, 0, 4, 0.002, **kind))
    redoing.disown(worker)
    assert redoing.reopen()
    assert [batch.number for batch in ledger.reopen.call_args.args[0]] == list(range(100 - redone, 100))
