"""Load a file in MSCCL's XML, prove it, and keep the outcome for the plans of all sizes."""

import functools
import glob
import hashlib
import zlib
from pathlib import Path
from typing import NamedTuple

from allreduce_bench.algorithms.msccl.data import Data
from allreduce_bench.algorithms.msccl.document import MAX_BYTES, Document, parse
from allreduce_bench.algorithms.msccl.lanes import separate_lanes, shared_lanes
from allreduce_bench.algorithms.msccl.memory import Memory, check_races
from allreduce_bench.algorithms.msccl.moves import Moves
from allreduce_bench.algorithms.msccl.postponing import postponed
from allreduce_bench.algorithms.msccl.rounds import Transfer, transfers_of
from allreduce_bench.algorithms.msccl.slots import hang_on_runtime
from allreduce_bench.algorithms.msccl.waits import Waits
from allreduce_bench.collectives import Kind
from allreduce_bench.errors import InputError
from allreduce_bench.schedule.replay import ScheduleError
from allreduce_bench.specs import Attachment

_MOST_SEPARATE_LANES = 1024  # more take too long to simulate for every size
_MOST_POSTPONED = 100_000  # with more transfers, a second order takes too long to simulate


class Loaded(NamedTuple):
    """This is a file that was parsed without error. Its steps have not been proved yet."""

    document: Document
    digest: str  # a short hash of the file


class Proved(NamedTuple):
    """This is the outcome of proving a correct file: its schedules, and facts for its `Plan`."""

    forms: list[Moves]  # schedules to choose from, which differ only in steps and lanes
    same_bits: bool
    caution: str  # see `Plan.caution`


def read(path: Path) -> Attachment:
    """Return the content of the file at `path`. Raise InputError if it is no file, or too large."""
    if not path.is_file():
        if longer := next(path.parent.glob(f"{glob.escape(path.name)},*"), None):
            raise InputError(f"msccl: a comma ends the path in a spec; rename {longer}")
        raise InputError(f"msccl: {path} is not a file; give the path of a schedule in MSCCL's XML")
    if path.stat().st_size > MAX_BYTES:
        raise InputError(f"{path} is larger than the limit of {MAX_BYTES >> 20} MiB")
    return Attachment(str(path), zlib.compress(path.read_bytes()))


@functools.lru_cache(maxsize=16)
def load(file: Attachment) -> Loaded:
    """Parse a file. Raise InputError if it is not MSCCL's XML."""
    content = zlib.decompress(file.packed)
    try:
        return Loaded(parse(content), hashlib.sha256(content).hexdigest()[:8])
    except InputError as error:
        raise InputError(f"{file.path}: {error}") from None


@functools.lru_cache(maxsize=16)
def verdict(document: Document, kind: Kind) -> Proved | str:
    """Return the result of `prove` for a correct document, or else the error message as text.

    Unlike an exception, the message is cached, so a wrong file is not proved again for each size.
    """
    try:
        return prove(document, kind)
    except ScheduleError as error:
        return str(error)


def prove(document: Document, kind: Kind) -> Proved:
    """Prove that `document` computes `kind`, and translate it into schedules of ours.

    The proof is made in place, out of place or both, as the file's attributes say. Raise
    ScheduleError if the document is wrong. The message names the rank, and where possible the
    thread block and the step.
    """
    waits = Waits(document)
    memory, data = _followed(document, kind, waits, document.in_place)
    if document.in_place and document.out_of_place:
        try:
            _followed(document, kind, waits, in_place=False)
        except ScheduleError as error:
            raise ScheduleError(f'it has outofplace="1", but out of place, {error}') from None
    early = transfers_of(memory, waits, data.only_added())
    forms = _forms(early, document)
    if len(early) <= _MOST_POSTPONED and (late := postponed(early)) != early:
        forms += _forms(late, document)
    return Proved(forms, data.same_bits, hang_on_runtime(document, waits))


def _forms(transfers: list[Transfer], document: Document) -> list[Moves]:
    """Return one or two schedules for `transfers`, which assign them to lanes differently.

    The first has few lanes. The second has as many as possible, and is left out if it is the same
    or has too many lanes.
    """
    separate = separate_lanes(transfers, document.ranks)
    divisions = [shared_lanes(transfers, separate)]
    if separate != divisions[0] and max(separate) < _MOST_SEPARATE_LANES:
        divisions.append(separate)
    width = document.chunks_per_block
    return [Moves(transfers, lanes, document.ranks, width) for lanes in divisions]


def _followed(document: Document, kind: Kind, waits: Waits, in_place: bool) -> tuple[Memory, Data]:
    memory = Memory(document, kind, in_place)
    check_races(memory, waits)
    return memory, Data(memory, waits)
