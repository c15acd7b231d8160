"""The protocol's version and its limits. docs/reference/commands.md states them for users."""

from gradwire.core.settings.declared import MAX_WORKERS as MAX_WORKERS
from gradwire.core.tensors.spool import PART_BYTES as PART_BYTES
from gradwire.core.tensors.spool import is_large

PROTOCOL_VERSION = 8

MAX_CONNECTIONS = 2 * MAX_WORKERS  # room for workers that are still building their model, and for `status`
HANDSHAKE_SECONDS = 10.0  # from the call to the first frame
MAX_NAME_LENGTH = 64
MAX_TEXT_LENGTH = 20_000  # a traceback or a reason
MAX_STRANGER_BYTES = 2**14  # any message before admission
MAX_WORKER_HEADER_BYTES = 2**21  # figures for some 10,000 tensors
MAX_SERVER_HEADER_BYTES = 2**24  # the layout of some 100,000 tensors
MAX_BATCH_BYTES = 2**31
MAX_SKELETON_BYTES = 2**26  # the strings and containers of one batch

PIECE_BYTES = 2**17  # about a second on a 1 Mbit/s link, so that a long message still shows signs of life
WINDOW_BYTES = 2**22  # unacknowledged bytes for each peer: 670 Mbit/s at 50 ms of round trip
LEAST_WINDOW_BYTES = 2 * PIECE_BYTES
MAX_BACKLOG_BYTES = 2 * WINDOW_BYTES  # read from a connection, with no whole message among them
DATA_PIECE_BYTES, DATA_WINDOW_BYTES = 2**18, 2**22  # of the owner's files: one request, and all that are open
MAX_PROBE_BYTES = 2**20
INBOX_BYTES = 2**28  # beyond this, uploads take turns


def inbox_bytes(weights: int) -> int:
    return min(INBOX_BYTES, weights // 12) if is_large(weights) else INBOX_BYTES


def window_bytes(inbox: int, peers: int) -> int:
    """All windows together take about as much as the inbox. A power of two, so that it seldom changes."""
    return min(WINDOW_BYTES, max(LEAST_WINDOW_BYTES, 1 << (inbox // peers).bit_length()))


def payload_limit(pull_bytes: int) -> int:
    """No codec is much larger than the raw weights."""
    return pull_bytes + pull_bytes // 8 + MAX_WORKER_HEADER_BYTES
