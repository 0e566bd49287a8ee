"""This module recognises a log by its content. One file may hold the output of several tools."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import NamedTuple

from allreduce_bench.bench.results.importers import imb, nccl_json, nccl_text, osu
from allreduce_bench.bench.results.importers.log import Log
from allreduce_bench.bench.results.row import Row
from allreduce_bench.collectives import ALLGATHER, ALLREDUCE, COLLECTIVES, REDUCE_SCATTER, Kind
from allreduce_bench.errors import InputError
from allreduce_bench.units import format_count

_TEXT: dict[str, Callable[[Log], list[Row] | None]] = {
    "nccl-tests": nccl_text.read,
    "OSU": osu.read,
    "IMB": imb.read,
}
# Sets of collectives, in order of preference. The first set that has rows in a log is imported.
_Choices = Sequence[tuple[Kind, ...]]
_USUAL_CHOICES = [(ALLREDUCE,), (REDUCE_SCATTER, ALLGATHER)]


def import_log(log: Log) -> list[Row] | None:
    """Return the log's rows, or None if no known tool wrote the log.

    Unless the user names collectives, the allreduce rows are imported. If there are none, the
    reduce-scatter and all-gather rows are imported. If there are none of those either, the rows of
    all other collectives are imported.
    """
    named = log.hints.collectives
    happened, best = _best_repair(log, [named] if named else _USUAL_CHOICES)
    if best.outcome == [] and not named:
        happened, best = _best_repair(log, [tuple(COLLECTIVES.values())])
    if happened:
        log.say(happened)
    for message in best.said:
        log.tell(message)
    if isinstance(best.outcome, InputError):
        raise best.outcome
    return best.outcome


class _Reading(NamedTuple):
    """This is the outcome of one attempt to read a log, with the messages for the user."""

    outcome: list[Row] | InputError | None
    said: list[str]

    @property
    def rows(self) -> int:
        return len(self.outcome) if isinstance(self.outcome, list) else 0


def _best_repair(log: Log, choices: _Choices) -> tuple[str, _Reading]:
    """Return a message on how `log` was repaired, and the result of importing the repaired log.

    The log is read as it is, and again after each possible repair, such as joining wrapped lines.
    The attempt that gives the most rows is returned. The message is empty if that attempt needed no
    repair.
    """
    versions = [("", log), *log.originals()]
    readings = ((happened, _attempt(each, choices)) for happened, each in versions)
    return max(readings, key=lambda each: each[1].rows)


def _attempt(log: Log, choices: _Choices) -> _Reading:
    """Try to import `log`, and return the rows or the error, with the messages for the user.

    Nothing is shown or raised yet, because the caller may choose another repair of the same log.
    """

    def reading(wanted: tuple[Kind, ...]) -> _Reading:
        said: list[str] = []
        try:
            return _Reading(_import(replace(log, wanted=wanted, tell=said.append)), said)
        except InputError as error:
            return _Reading(error, [])

    first = reading(choices[0])
    if first.outcome != []:
        return first
    return next((other for other in map(reading, choices[1:]) if other.outcome), first)


def _import(log: Log) -> list[Row] | None:
    """Run every tool's reader on the log, and fill in each row's run, case and label."""
    readers = {"nccl-tests": nccl_json.read} if log.text.lstrip().startswith("{") else _TEXT
    found = {tool: rows for tool, read in readers.items() if (rows := read(log)) is not None}
    if not found:
        return None
    for tool, rows in found.items():
        if rows:
            name = "oneCCL" if all(row.backend == "oneccl" for row in rows) else tool
            log.say("imported " + format_count(len(rows), f"{name} row"))
    rows = [row for own in found.values() for row in own]
    run = "log-" + hashlib.sha256(repr(rows).encode()).hexdigest()[:10]
    # Logs say little about their setting, so by default each file gets a label of its own.
    label = str(log.path) if log.hints.label is None else log.hints.label
    return [replace(row, run=run, case=case, label=label) for case, row in enumerate(rows)]
