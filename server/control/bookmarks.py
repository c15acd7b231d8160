"""A coordinator's state as it travels with each update to scripts, and comes back after the server was killed."""

from __future__ import annotations

from typing import Any

from gradwire.protocol.messages import Bookmark


def make_bookmark(state: dict[str, Any], loops: int) -> Bookmark:
    ledger = state["ledger"]
    done = (ledger["done_below"], ledger["done"], tuple(ledger["restart_point"]))
    amounts = (ledger["samples"], ledger["epochs_done"], ledger["unleased"], state["elapsed"])
    return Bookmark(*done, *amounts, loops, [index for index, _ in state["unfinished"]], state["lost_steps"])


def moved_to(state: dict[str, Any], version: int, bookmark: Bookmark) -> dict[str, Any]:
    ledger = {
        "done_below": bookmark.done_below,
        "done": bookmark.done_beyond,
        "restart_point": list(bookmark.restart_point),
        "samples": bookmark.samples,
        "epochs_done": bookmark.epochs,
        "unleased": bookmark.unleased,
    }
    names = dict(state["unfinished"])
    unfinished = [(index, names.get(index, f"the script with index {index}")) for index in bookmark.unfinished]
    times = dict.fromkeys(("elapsed", "train_seconds"), bookmark.seconds)
    sites = {"unfinished": unfinished, "lost_steps": bookmark.lost_steps}
    return state | times | sites | {"rounds": version, "ledger": state["ledger"] | ledger}
