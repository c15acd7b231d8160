"""Every message. On the wire each is a length, a MessagePack header and a body of raw bytes.

A connection runs Knock, Offer, Join, Welcome, then training, then End or Goodbye. A script gets FinalPart before End.
A pull runs Contents, Want, Pull, so it cannot overtake the Welcome.
A server with no job gets its model from the first script, by Propose, Upload, FirstModel, Part and
FirstOrigin, and offers anew.
A resumed one gets what it has lost from a script, by Join, WantView and LostView, and all then connect anew.
`status` sends Ask in place of Knock, and gets Status.
Messages keep their order within a lane, and only there.
"""

from __future__ import annotations

import struct
from collections.abc import Sequence
from enum import IntEnum
from typing import Annotated, ClassVar

import msgspec
from msgspec import Meta

from gradwire.core.errors import PeerError
from gradwire.core.job.datasets import Fingerprint
from gradwire.core.model.base import Origin
from gradwire.core.model.fingerprints import Fingerprints
from gradwire.core.model.layout import Entry
from gradwire.core.plan import Plan, Scale
from gradwire.core.records import MAX_METRICS, Amount, Figures, Memory
from gradwire.core.tensors.raw import Buffer
from gradwire.core.tensors.spool import Chunk
from gradwire.protocol import limits

Count = Annotated[int, Meta(ge=0, le=2**63 - 1)]
Samples = Annotated[int, Meta(ge=0, le=2**32)]
Share = Annotated[float, Meta(ge=0, le=1)]
LARGEST = 1e300  # of a figure
Finite = Annotated[float, Meta(ge=-LARGEST, le=LARGEST)]
Name = Annotated[str, Meta(min_length=1, max_length=limits.MAX_NAME_LENGTH)]
Text = Annotated[str, Meta(max_length=limits.MAX_TEXT_LENGTH)]

MAX_NORMS = 1024  # in one report
MAX_BURSTS = 16
MAX_SCHEDULERS = 16
EVERY_EPOCH = 2**62
SKETCH_WIDTH = 256
NEW_LAYOUT = "weights that were frozen are now trained, so every worker joins anew"

Attributes = dict[str, bool | int | float | str]  # see core/model/extra_state.py
Gaps = Annotated[list[Count], Meta(max_length=MAX_SCHEDULERS)]  # for each scheduler, the steps between two of its own
Burst = tuple[Count, Amount]  # bytes that arrived in one stretch, and the seconds that they took


class Lane(IntEnum):
    CONTROL = 0
    MODEL = 1
    DATA = 2
    PULL = 3
    PROBE = 4


class Message(msgspec.Struct, array_like=True, frozen=True, tag=True):
    """Those of every step have a tag of one letter, since on a thin link headers are much of the traffic."""

    lane: ClassVar[Lane] = Lane.CONTROL


class Knock(Message, frozen=True):
    """Asks what to build."""


class JobOffer(msgspec.Struct, array_like=True, frozen=True):
    name: Text
    digest: Text
    args: dict[str, str]
    seed: Annotated[int, Meta(ge=0, lt=2**32)]
    data: Fingerprint
    modules: dict[str, str] = {}  # a digest of each of the user's own


class Offer(Message, frozen=True):
    run_id: Name
    layout: list[Entry]  # empty while the server waits for a worker to bring the model
    job: JobOffer | None = None  # with none, the workers bring their own loop and data
    promoted: list[str] = []  # built frozen, and trained by now
    sets_length: bool = False  # in epochs or batches, so a script's one pass over shared data lasts the whole run
    earlier_blocks: Count = 0  # of a launched script, each of which was a run of its own
    epochs: Amount | None = None  # the run's --epochs
    seed: Count = 0
    script_seed: Count = 0  # torch's, in the script that brought the model
    has_script: bool = False  # that it has launched, and may send
    fingerprints: Fingerprints = {}  # of the frozen tensors, for a worker that keeps its own


class WantCode(Message, frozen=True):
    """From a worker that has no copy of the job. Code travels only this way."""


class DataEntry(msgspec.Struct, array_like=True, frozen=True):
    name: Text
    size: Count
    digest: Annotated[str, Meta(pattern=r"^[0-9a-f]{64}\Z")]


class WantData(Message, frozen=True):
    """A piece of one of the files that came as a DataEntry."""

    digest: Name
    offset: Count


class DataPiece(Message, frozen=True):
    lane = Lane.PULL
    digest: Name
    offset: Count


class Code(Message, frozen=True):
    """The body is the listed files."""

    job: Text
    files: list[tuple[Text, Count]]  # relative path and size
    packages: dict[Text, Text]  # what the files import, and the name under which it is installed
    withheld: bytes = b""  # digests of the names of the owner's other files
    originals: dict[Text, Text] = {}  # for the owner's own worker: where the files lie, and the working folder as "."
    arguments: list[Text] | None = None  # these three are of a script
    versions: dict[Text, Text] = {}  # of the packages
    data: list[DataEntry] = []


class Propose(Message, frozen=True):
    """A script has a model of this size, for a server that offered none."""

    model_bytes: Count


class Upload(Message, frozen=True):
    """It is this script's model that the run will train."""


class Queued(Message, frozen=True):
    """Another script's model is on its way."""


class FirstModel(Message, frozen=True):
    """Parts follow, with the bytes of every tensor that the server is to hold."""

    lane = Lane.MODEL
    name: Name
    layout: list[Entry]
    is_adaptive: bool
    seed: Count = 0


class FirstOrigin(Message, frozen=True):
    """It follows the last part, so that the base's fingerprints are taken while those travel."""

    lane = Lane.MODEL
    origin: Origin


class Part(Message, frozen=True):
    """The body is the next bytes of the first model, packed. Half of a new LoRA adapter is zeros."""

    lane = Lane.MODEL
    size: Count


class LoopState(msgspec.Struct, array_like=True, frozen=True):
    index: Count | None = None  # that it had, or was launched with
    steps: Count = 0  # on data of its own
    unsettled: Count = 0  # of those; no update had included them when its last connection broke
    done: Count = 0  # the run's batches in its view
    unscaled: Annotated[str, Meta(max_length=200)] = ""  # its optimizers that the scaling rule does not know


class Bookmark(msgspec.Struct, array_like=True, frozen=True):
    """Where a run of scripts stood at an update. With that and the view, a script can restore a killed server."""

    done_below: Count
    done_beyond: list[Count]
    restart_point: tuple[Count, Count]
    samples: Count
    epochs: Amount
    unleased: Count
    seconds: Amount
    loops: Count
    unfinished: list[Count]  # the indices of loops on private data
    lost_steps: Count

    @property
    def done(self) -> int:
        return self.done_below + len(self.done_beyond) + self.unleased


class WantView(Message, frozen=True):
    """The script's view is later than the server's own weights."""


class LostView(Message, frozen=True):
    """The body is the view, then its buffers."""

    lane = Lane.MODEL
    version: Count
    bookmark: Bookmark


class Join(Message, frozen=True):
    worker_id: Name  # lasts as long as the worker's process
    name: Name
    layout_fingerprint: Name
    frozen_digest: Name
    version: Count | None  # of the view that the worker still holds
    checksum: Count
    has_data: bool = False
    buffers_digest: Text = ""  # from a worker that still holds its own first weights
    codec: Name | None = None  # for its pushes, whatever the plan says
    host: Text = ""
    cpu_threads: Count = 0  # none, if it computes on an accelerator
    loop: LoopState = LoopState()
    other_precision: Annotated[str, Meta(max_length=200)] = ""  # in which it holds the frozen weights, in words


class Welcome(Message, frozen=True):
    lane = Lane.MODEL
    name: Name
    incarnation: Name  # of this server process
    version: Count | None = None  # that the worker's view turned out to be
    index: Count = 0
    has_trained: bool = False  # these three tell a script where the run stands
    progress: Share = 0.0
    gaps: Gaps = []


class Refusal(Message, frozen=True):
    reason: Text
    is_final: bool = False  # also for the same machine, restarted


class Probe(Message, frozen=True):
    """The body is filler, which measures the link. The worker answers with as much."""

    lane = Lane.PROBE


class Probed(Message, frozen=True):
    lane = Lane.PROBE
    seconds: Amount  # that the probe took to arrive


class Contents(Message, frozen=True):
    """Announces a pull. The body has digests: of the view's pieces, the buffers, then the frozen tensors."""

    lane = Lane.MODEL
    version: Count


class Want(Message, frozen=True):
    version: Count
    tensors: list[Count]  # those of the contents that the worker does not hold


class Pull(Message, frozen=True):
    """The body is the listed tensors. What has arrived is kept, so a broken pull goes on from there."""

    lane = Lane.PULL
    version: Count
    checksum: Count
    tensors: list[Count]
    bytes_left: Count = 0  # in the messages that follow


class Update(Message, frozen=True, tag="u"):
    """The body is the encoded change of the view, then the listed buffers."""

    lane = Lane.MODEL
    base: Count
    version: Count
    checksum: Count
    payload_bytes: Count
    buffers: list[Count]
    included: Count = 0  # the receiver's pushes of this fragment are in, up to this id
    fragment: Count | None = None  # None for the whole model
    is_echo: bool = False  # the payload is that of the included push
    edit_step: Count | None = None  # if the payload is a script's edit: the steps that its loop had taken
    bookmark: Bookmark | None = None
    kept: Annotated[float, Meta(ge=0, le=1)] = 1.0  # of the receiver's remainder, after another's flush


class Arrived(Message, frozen=True, tag="a"):
    """A pull or an update has crossed the link, so the server may send more."""

    version: Count
    is_pull: bool


class Dataset(msgspec.Struct, array_like=True, frozen=True):
    """A script's training data."""

    steps: Count  # of an epoch; 0 until a stream has ended
    samples: Count
    digests: Annotated[list[Name], Meta(max_length=64)]  # of more and more samples, for as long as there was time
    order: Annotated[str, Meta(max_length=64)]  # a digest of the first epoch's batches
    is_stream: bool = False


class Declare(Message, frozen=True):
    """A script is about to go through this data. Its orders then say how."""

    data: Dataset
    start: Count  # the steps that it has taken, by a state that it has restored
    ahead: Annotated[int, Meta(ge=0, le=64)]  # leases that it wants beyond the usual
    insists: bool  # on sharing, so the same data in other batches is a mistake
    is_own: bool = False  # whatever the others have


class Reading(msgspec.Struct, array_like=True, frozen=True):
    is_shared: bool
    start: Count = 0  # these two are for data of its own: the steps to pass over
    turn: Count = 0  # and its number among loops that have the same


class EpochEnds(Message, frozen=True):
    """The shared stream has only so many steps."""

    steps: Annotated[int, Meta(ge=1, le=2**62)]


class Orders(Message, frozen=True):
    lane = Lane.MODEL
    plan: Plan
    steps: Count  # batches between two pushes of a fragment
    ahead: Count  # while its last push is in flight, compute no more than so many
    round_end: Count | None = None  # in lockstep: the batches below this number belong to the open round
    scale: Scale | None = None  # of local steps
    is_paused: bool = False  # also before the start
    reading: Reading | None = None  # of the data that it has declared
    epochs_done: Count = 0  # for a loop that waits for the end of its epoch
    epoch_start: Count = 0  # the steps of those epochs
    push_at: Count | None = None  # on private data: push all fragments at this step, in place of every `steps`
    settled_edit: Count = 0  # the updates before this hold the outcome of its edits, up to this id


class WantBatches(Message, frozen=True):
    """A script goes through a dataset that every script has."""

    epochs: Count  # it takes batches of so many, from the run's first
    limit: Count = 0  # and, unless this is 0, only the run's first so many


class NoMore(Message, frozen=True):
    """For now, the leases that came before are all that the loop gets."""

    lane = Lane.DATA
    generation: Count


class Validated(Message, frozen=True):
    """A script's held-out figures. It waits for the answer, since the server may want its weights."""

    lane = Lane.MODEL
    loss: Finite
    metrics: Annotated[dict[Text, Finite], Meta(max_length=MAX_METRICS)]


class Judged(Message, frozen=True):
    wants_weights: bool


class BestWeights(Message, frozen=True):
    """The body is the trained tensors, then the buffers."""

    lane = Lane.MODEL


class Kept(Message, frozen=True):
    """The best weights have arrived."""


class Edit(Message, frozen=True):
    """A script has changed weights between two steps. The body is the edit, then the listed buffers."""

    lane = Lane.MODEL
    id: Count
    base: Count  # the model held the other loops' edits up to this version
    payload_bytes: Count
    buffers: list[Count]
    direction: Annotated[list[Finite], Meta(max_length=SKETCH_WIDTH)]  # a sketch of the change, of length 1
    digest: Text  # of the edited tensors' new values
    is_relative: bool  # it scales or shifts, so twice is not the same as once
    steps: Count  # that the loop had taken
    is_final: bool  # it came after the last


class Finished(Message, frozen=True):
    """A script has left its loop, and waits for the final weights."""

    lane = Lane.MODEL
    is_early: bool = False  # it has decided that training is over, for the other copies too
    will_validate: bool = False  # the final weights


class Extra(Message, frozen=True):
    """The body, if any, is the modules' extra state, as a batch is encoded."""

    lane = Lane.MODEL
    attributes: Attributes = {}


class Changed(Message, frozen=True):
    """These frozen weights have thawed or moved. The body, if any, is their values. The worker then joins anew."""

    lane = Lane.MODEL
    names: list[str]
    drops_work: bool = False  # or else it flushes


class Restart(Message, frozen=True):
    """Drop leases and pending work, and go back to the view. Work of an earlier generation no longer counts."""

    lane = Lane.MODEL
    generation: Count


class Ready(Message, frozen=True):
    lane = Lane.MODEL
    generation: Count


class Diverged(Message, frozen=True):
    """The worker's view has the wrong checksum, so it needs a pull."""


class Lease(Message, frozen=True, tag="l"):
    """The body is the packed batch. It is empty if the worker holds these samples."""

    lane = Lane.DATA
    generation: Count
    number: Count
    epoch: Count
    index: Count
    samples: Count
    rate_factor: Finite
    batch_bytes: Annotated[int, Meta(ge=0, le=limits.MAX_BATCH_BYTES)] = 0
    indices: list[Count] = []  # only for a worker that may hold or keep them
    keep: bool = False
    position: Count = 0  # the run's batches before it, for schedulers
    epoch_steps: Count = 0  # for a script, once they are known


MARKED_STEPS = range(3, 6)  # a loop reseeds after its first step, and may have drawn the second batch by then


class Computed(Message, frozen=True, tag="c"):
    generation: Count
    number: Count  # of the lease, or else of the script's own step
    loss: Finite
    weight: Amount
    seconds: Amount
    metrics: Annotated[dict[Text, Finite], Meta(max_length=256)] = {}
    kept: bool = False  # the batch's samples are now in the worker's cache
    batch_bytes: Count = 0  # as they came with the lease
    own_samples: Samples = 0  # of a script's step on data of its own, which has no lease
    mark: Finite = 0.0  # of such a step's gradient, early on; loops on the same data have the same
    version: Count = 0  # of the view on which it took the step
    length: Count = 0  # of that loop, or of its epoch, if it is known
    samples: Samples | None = None  # of a lease that the script has filled by itself
    progress: Share = 0.0  # of a script, if it knows its length
    gaps: Gaps = []


class Failed(Message, frozen=True):
    generation: Count
    number: Count
    reason: Text
    spoiled: bool = False  # the worker's pending work is lost too
    is_not_finite: bool = False
    parameter: Annotated[str, Meta(max_length=200)] | None = None  # nearest the loss, among those that are not
    is_mistake: bool = False  # in the job, so another try or --skip-batches is of no use


class Report(Message, frozen=True):
    figures: Figures
    memory: Memory | None = None
    norms: Annotated[list[Amount], Meta(max_length=MAX_NORMS)] = []  # of each batch's gradient
    gradients: bytes = b""  # of one batch: for each trained tensor, the fields of a Gradient as float32
    metrics: Annotated[dict[Text, tuple[Finite, Amount]], Meta(max_length=MAX_METRICS)] = {}  # (mean, weight)
    epoch: Count = 0  # of the batch that the metrics are from
    bursts: Annotated[list[Burst], Meta(max_length=MAX_BURSTS)] = []
    busy_cores: Amount = 0.0  # that its process has used, on average


class RunFigures(Message, frozen=True):
    """How the run is doing, and this worker in it. Each pair is the worker's figure, then the run's."""

    report_seconds: Amount
    progress: Amount
    workers: Count
    loss: tuple[Finite | None, Finite | None]
    samples_per_second: tuple[Finite, Finite]
    waiting: tuple[Finite, Finite]  # a share of the time


class Ask(Message, frozen=True):
    """Asks for the run's snapshot, once."""


class Status(Message, frozen=True):
    """The body is the snapshot."""


class Push(Message, frozen=True, tag="p"):
    """The body is the encoded gradient or change, then the listed buffers, then the encoded edits."""

    lane = Lane.MODEL
    incarnation: Name
    generation: Count
    id: Count
    base: Count
    batches: list[Count]  # those that no earlier push has named
    weight: Amount
    untouched: list[Count]  # trained tensors that had no gradient
    payload_bytes: Count
    buffers: list[Count]
    fragment: Count | None = None
    is_final: bool = False  # it holds all that earlier pushes left out
    edited: list[Count] = []  # trained tensors that the forward pass changed, which no gradient tells of
    edit_bytes: Count = 0
    own_batches: Annotated[int, Meta(ge=0, le=2**20)] = 0  # these two had no leases
    own_samples: Annotated[int, Meta(ge=0, le=2**52)] = 0
    own_total: Count = 0  # such steps in all, of this loop
    own_position: Count = 0  # in data that it has declared
    samples: list[Samples] = []  # of each of `batches`, if the script has filled them by itself


class Flush(Message, frozen=True):
    """No more batches are coming for now: push what there is. If final, drop the leases and send the remainder too."""

    lane = Lane.MODEL
    is_final: bool = False
    free_bytes: Count = 2**18  # that the worker's link carries in no time to speak of


class Flushed(Message, frozen=True):
    """Follows the final pushes. The body, if any, is what fp32 could not hold of each fp64 tensor."""

    lane = Lane.MODEL
    generation: Count


class FinalPart(Message, frozen=True):
    """The body is the next bytes of the final weights, within one tensor."""


class End(Message, frozen=True):
    """A script has by then been sent the final values of the listed tensors."""

    status: Name
    reason: Text = ""
    tensors: list[str] = []
    incarnation: Text = ""


class Goodbye(Message, frozen=True):
    lane = Lane.MODEL  # behind the last push


_Joining = Knock | Ask | WantCode | WantData | Join | Probed | Want
_OfOwnLoop = Declare | WantBatches | EpochEnds | Edit | Validated | BestWeights | Finished
_FromScript = Propose | FirstModel | Part | FirstOrigin | LostView | _OfOwnLoop
_Working = Arrived | Ready | Diverged | Computed | Failed | Report | Push | Flushed | Goodbye | Extra | Changed
FromWorker = _Joining | _FromScript | _Working
_Admitting = Offer | Code | DataPiece | Upload | Queued | WantView | Welcome | Refusal | Probe | Contents | Pull
_ToScript = NoMore | Judged | Kept | FinalPart
FromServer = _Admitting | Update | Orders | Restart | Lease | Flush | End | RunFigures | Status | Extra | _ToScript


def needs_own_loop(message: Message, body: memoryview) -> bool:
    """Whether it tells of private data, an edit or an end of its own, none of which the built-in loop has."""
    match message:
        case Push():
            return bool(message.own_batches or message.own_samples or message.samples)
        case Computed():
            return bool(message.own_samples) or message.samples is not None
        case Flushed():
            return bool(len(body))
    return isinstance(message, _OfOwnLoop)


_LENGTH = struct.Struct("<I")
_ENCODER = msgspec.msgpack.Encoder()


def encode(message: Message, body: Sequence[Chunk] = ()) -> list[Chunk]:
    header = _ENCODER.encode(message)
    return [_LENGTH.pack(len(header)) + header, *body]


class Decoder:
    def __init__(self, expected: object, max_header_bytes: int) -> None:
        self._decoder: msgspec.msgpack.Decoder[Message] = msgspec.msgpack.Decoder(expected)
        self._max_header_bytes = max_header_bytes

    def decode(self, data: Buffer) -> tuple[Message, memoryview]:
        view = memoryview(data)
        try:
            (length,) = _LENGTH.unpack_from(view)
            if length > min(self._max_header_bytes, len(view) - _LENGTH.size):
                raise PeerError(f"a message declares a header of {length} bytes")
            end = _LENGTH.size + length
            return self._decoder.decode(view[_LENGTH.size : end]), view[end:]
        except (struct.error, msgspec.DecodeError, RecursionError, ValueError) as error:
            raise PeerError(f"a malformed message: {str(error)[:200]}") from None


FROM_WORKER = Decoder(FromWorker, limits.MAX_WORKER_HEADER_BYTES)
FROM_SERVER = Decoder(FromServer, limits.MAX_SERVER_HEADER_BYTES)
