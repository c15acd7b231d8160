"""Checking a worker's model against the one that the server offers."""

import logging
from collections.abc import Callable, Sequence

from torch import nn

from gradwire.core.errors import JobDiffersError
from gradwire.core.model.fingerprints import Fingerprints, differing, fingerprints_of, main_form
from gradwire.core.model.layout import Entry, Layout, first_difference, types_of
from gradwire.core.text import printable
from gradwire.protocol.messages import Offer

log = logging.getLogger(__name__)


class OwnModel:
    def __init__(self, model: nn.Module, make_layout: Callable[..., Layout] = Layout) -> None:
        self.model, self._make_layout, self.other_precision = model, make_layout, ""
        self._fingerprints: Fingerprints = {}  # each takes a pass over its tensor
        self._has_joined = False

    def fingerprints(self, layout: Layout, entries: Sequence[Entry]) -> Fingerprints:
        known = self._fingerprints
        known |= fingerprints_of(layout, (entry for entry in entries if entry.name not in known))
        return {entry.name: known[entry.name] for entry in entries if entry.name in known}

    def layout_as_offered(self, offer: Offer) -> Layout:
        """By the time a worker rejoins, its code may have switched `requires_grad` either way."""
        kinds = {entry.name: entry.kind == "trained" for entry in offer.layout if self._has_joined}
        base = [entry.name for entry in offer.layout if entry.kind == "base"]
        types = types_of(e for e in offer.layout if offer.fingerprints or offer.promoted or not e.is_float)
        layout = self._make_layout(self.model, kinds | dict.fromkeys(offer.promoted, True), base, types)
        if difference := first_difference(layout.entries, offer.layout, "on the server"):
            raise JobDiffersError(f"this worker's model differs from the server's: {printable(difference)}")
        self._compare_frozen(layout, offer.fingerprints)
        self._has_joined = True
        return layout

    def _compare_frozen(self, layout: Layout, theirs: Fingerprints) -> None:
        following = set(layout.following)
        kept = [entry for entry in layout.untrained if entry not in following]
        ours = self.fingerprints(layout, kept)
        if names := differing(kept, ours, theirs):
            others = f", as do {len(names) - 1} more of its {len(kept)} tensors" * (len(names) > 1)
            raise JobDiffersError(
                f"this worker's frozen base is not the run's: {printable(names[0])} has other values{others}. "
                "Load the same pretrained model; if a frozen part is random, seed it alike on every machine"
            )
        own_form, run_form = main_form(kept, ours), printable(main_form(kept, theirs))
        if own_form != run_form and not self._has_joined:
            self.other_precision = f"in {own_form}, where the run began with {run_form}"
            log.info("this worker holds the run's frozen weights %s", self.other_precision)
