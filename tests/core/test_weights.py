"""The weights as spans of one vector, wherever and however their tensors are stored."""

import itertools
from unittest import mock

import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from gradwire.compression import delta
from gradwire.compression.registry import parse_codec
from gradwire.core.model.layout import Layout, move_model
from gradwire.core.model.weights import Weights
from gradwire.core.tensors.transfer import CPU
from gradwire.worker.sync.adding import add_to_parts

TENSORS = st.tuples(
    st.integers(0, 5), st.integers(1, 5), st.sampled_from([torch.float32, torch.float64]), st.booleans()
)


@given(st.lists(TENSORS, max_size=5), st.data(), st.sampled_from(["none", "topk:0.3"]), st.booleans())
def test_adding_to_a_span_changes_just_that_of_the_models_own_tensors(kinds, data, codec, is_on_host):
    made = [torch.ones(rows, columns, dtype=dtype) for rows, columns, dtype, _ in [*kinds, (2, 2, torch.float32, 0)]]
    model = nn.ParameterList(
        [each.t() if kind[3:] == (True,) else each for each, kind in itertools.zip_longest(made, kinds, fillvalue=())]
    )
    places = [(each.data_ptr(), each.stride(), each.dtype) for each in model]
    weights = Weights(Layout(model), CPU)
    start = data.draw(st.integers(0, weights.layout.size - 1))
    span = slice(start, data.draw(st.integers(start + 1, weights.layout.size)))
    _, change = parse_codec(codec).encode_with_delta(torch.arange(1.0, span.stop - start + 1), ((span.stop - start,),))
    expected = torch.ones(weights.layout.size)
    expected[span] -= change.dense()
    with mock.patch.object(delta, "is_on_host", lambda _: is_on_host):
        add_to_parts(change, weights.parts(span), -1.0)
    weights.copy_to_model(weights.layout.indices_in(span))
    assert torch.equal(torch.cat([each.detach().float().flatten() for each in model]), expected)
    assert [(each.data_ptr(), each.stride(), each.dtype) for each in model] == places


def test_a_buffer_that_two_modules_share_stays_one_on_another_device():
    model = nn.Sequential(nn.BatchNorm1d(2), nn.BatchNorm1d(2))
    model[1].running_mean = model[0].running_mean
    move_model(model, torch.device("meta"))
    assert model[0].running_mean.is_meta and model[1].running_mean is model[0].running_mean
    assert model[1].running_var is not model[0].running_var
