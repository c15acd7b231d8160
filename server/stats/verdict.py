"""Whether validation shows that the model has improved."""

from gradwire.core.records import Finding, Snapshot, Validation


def verdict(run: Snapshot, best: Validation | None, has_parts: bool = True) -> Finding | None:
    """`best` has the lowest loss. A script reports its figures whole, so their noise is not known."""
    first, latest, gain = run.first_validation, run.validation, run.improvement
    if first is None or best is None or latest is None:
        return (
            Finding("unverified", "Not verified: there is no validation data, or none was reported.")
            if run.rounds
            else None
        )
    if latest.samples == first.samples:
        return None
    if best.loss >= first.loss:
        return Finding("not improving", f"Not improving: no validation loss has beaten the first, {first.loss:.4g}.")
    if not has_parts and latest.loss < first.loss:
        return Finding("improving", f"Improving: validation loss fell from {first.loss:.4g} to {latest.loss:.4g}.")
    if not has_parts:
        return Finding("not improving", f"No longer improving: validation loss is back at {latest.loss:.4g}.")
    if gain is None:
        return Finding("unverified", "Not verified: validation fell, but it takes two batches or more to be sure.")
    figures = f"validation loss fell by {gain.difference:.3g} (95%: {gain.low:.3g} to {gain.high:.3g})"
    if gain.low <= 0:
        return Finding("unverified", f"Not verified yet: {figures}.")
    if latest.loss >= first.loss:
        return Finding("not improving", f"No longer improving: {figures}, but it is back at {latest.loss:.4g}.")
    return Finding("improving", f"Verifiably improving: {figures}.")
