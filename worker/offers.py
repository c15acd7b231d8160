"""Checking a worker's model against the one that the server offers."""

from torch import nn

from gradwire.core.errors import JobDiffersError
from gradwire.core.model.layout import Layout, first_difference
from gradwire.core.text import printable
from gradwire.protocol.messages import Offer


def layout_as_offered(model: nn.Module, offer: Offer, is_rejoining: bool = False) -> Layout:
    """By the time a worker rejoins, its code may have switched `requires_grad` either way."""
    kinds = {entry.name: entry.kind == "trained" for entry in offer.layout if is_rejoining}
    layout = Layout(model, kinds | dict.fromkeys(offer.promoted, True))
    if difference := first_difference(layout.entries, offer.layout, "on the server"):
        raise JobDiffersError(f"this worker's model differs from the server's: {printable(difference)}")
    return layout
