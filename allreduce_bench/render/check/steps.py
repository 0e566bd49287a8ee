"""What `arb check --steps` prints: a table for each step."""

import sys
from collections.abc import Iterable, Iterator, Sequence
from itertools import zip_longest
from shutil import get_terminal_size

import numpy as np

from allreduce_bench.bench.results.row import grouped
from allreduce_bench.render import cells
from allreduce_bench.render.check.history import ELEMENTS, HOLDINGS
from allreduce_bench.render.check.table import title
from allreduce_bench.render.sheet import shown, wrapped
from allreduce_bench.schedule.addresses import address_in_words
from allreduce_bench.schedule.goal import ranges
from allreduce_bench.schedule.origins import lines
from allreduce_bench.studies.check.buffers import Strip
from allreduce_bench.studies.check.view import Room, Send, State, StepView, View, label
from allreduce_bench.units import format_count

USUAL, ROOMY = Room(24, 64, 256, 600), Room(256, 1024, 1024, 4096)
_MOST_PHRASES = 6  # longer lists of what a node sends or holds in one step are cut short


def heading(view: View) -> list[str]:
    row = view.checked.row
    parts = row.plan, view.copy, title(row, row.fault), format_count(view.count, "element")
    return [part for part in parts if part]


def piece_sizes(view: View) -> str:
    """Return a sentence that says which elements each numbered piece of the buffer covers."""
    widths = np.unique(np.diff(view.cuts)).tolist()
    if view.strip:
        return _pieces_of_buffers(view, view.strip, widths)
    if len(view.cuts) == 2:
        return "The whole vector is piece 0."
    if widths == [1]:
        return "Piece i is element i."
    if len(widths) == 1:
        return f"Piece i is the {widths[0]:,} elements from {widths[0]:,} × i on."
    starts = ", ".join(map(str, view.cuts[view.pieces[:16]]))
    more = ", …" if len(view.pieces) > 16 else ""
    return f"Pieces {ranges(view.pieces[:16])} start at elements {starts}{more}."


def _pieces_of_buffers(view: View, strip: Strip, widths: list[int]) -> str:
    """Say which pieces make up the input, the output and scratch, and how long the pieces are."""
    numbered = enumerate(strip.buffers_at(view.cuts[:-1]))
    buffers = [
        f"the {same[0][1].name.lower()} is {_pieces(piece for piece, _ in same)}"
        for same in grouped(numbered, lambda pair: pair[1])
    ]
    sentence = f"{'; '.join(buffers).capitalize()}."
    if len(widths) == 1:
        return f"{sentence} A piece has {format_count(widths[0], 'element')}."
    shown = view.pieces[:16]
    starts = ", ".join(map(address_in_words, strip.addresses(view.cuts[shown]).tolist()))
    more = ", …" if len(view.pieces) > 16 else ""
    return f"{sentence} Pieces {ranges(shown)} start at {starts}{more}."


def print_steps(view: View) -> None:
    """Print a table for each step of a schedule.

    The tables are printed as plain lines of text, and not with rich. A long schedule has thousands
    of lines, and a line must not wrap inside a cell.
    """
    width = get_terminal_size().columns
    print()
    for line in wrapped(" · ".join(heading(view)), width):
        print(_bold(shown(line)))
    for line in _lines(view, width):
        print(shown(line))
    sys.stdout.flush()


def _bold(text: str) -> str:
    return f"\x1b[1m{text}\x1b[0m" if sys.stdout.isatty() else text


def _lines(view: View, width: int) -> Iterator[str]:
    if not view.frames and view.checked.row.status == "wrong" and not view.nodes:
        yield "It cannot be shown, because of the error above."
        return
    if not view.frames:
        yield "No transfer fits the choice." if view.lanes else "It moves nothing."
        return
    tables = [_grid(view, frame) for frame in view.frames]
    if not (fits := sum(_widths(tables)) <= max(width, 100)):
        tables = [_changes(view, frame) for frame in view.frames]
    columns = "Under a piece's number:" if fits else "Of each piece that a rank receives:"
    legend = f"{columns} the ranks whose contributions it holds after the step. {HOLDINGS}"
    if view.strip:
        legend += f" {ELEMENTS}"
    for note in (legend, piece_sizes(view), *_owners(view)):
        yield from wrapped(note, width)
    widths = _widths(tables)
    for frame, table in zip(view.frames, tables):
        source = lines(send.origin for send in frame.sends if send.origin)
        yield ""
        yield f"Step {frame.step} ({source})" if source else f"Step {frame.step}"
        for row in table:
            yield "".join(cell.ljust(size) for cell, size in zip(row, widths)).rstrip()
        if view.flaw and view.mark and view.mark[0] == frame.step:
            yield from wrapped(f"! {verdict(view)}", width)
    for note in (*_outcome(view), *view.left_out):
        yield ""
        yield from wrapped(note, width)


def verdict(view: View) -> str:
    """Return a sentence that says at which step, node and piece the schedule first goes wrong."""
    assert view.flaw and view.mark
    step, node, piece = view.mark
    place = f"step {step}, {view.topology.node_name(node)}, piece {piece}"
    return f"The first flaw ({place}): {view.flaw.cause.value}."


def _outcome(view: View) -> Iterator[str]:
    """Yield a sentence on why the plan is wrong, unless a printed step already shows the error.

    Yield nothing for a correct plan.
    """
    if view.mark and view.mark[0] not in (frame.step for frame in view.frames):
        yield verdict(view)
    elif view.checked.row.status == "wrong" and not view.mark:
        yield f"The plan is wrong: {view.checked.row.note}"


def _owners(view: View) -> Iterator[str]:
    """Yield a sentence that says which rank owns each piece of the buffer.

    A piece's owner is the rank whose block holds it. Pieces have owners only in a reduce-scatter or
    an all-gather that works on one vector. Otherwise nothing is yielded.
    """
    pairs = sorted(zip(view.owners, view.pieces))
    blocks = [
        f"{ranges(piece for _, piece in same)} to rank {same[0][0]}"
        for same in grouped(pairs, lambda pair: pair[0])
    ]
    if pairs and view.owners == view.pieces:
        yield "Piece i belongs to rank i."
    elif pairs:
        more = "; …" if len(blocks) > 16 else ""
        yield f"Pieces belong: {'; '.join(blocks[:16])}{more}."


def _widths(tables: Sequence[list[list[str]]]) -> list[int]:
    return [max(map(len, column)) + 2 for column in zip(*(r for table in tables for r in table))]


def _held(view: View, frame: StepView, after: State, node: int) -> list[str]:
    """Return, for each piece of `node`'s buffer, the ranks whose inputs it holds after the step.

    The piece where the schedule first goes wrong is marked with "!".
    """
    return [
        str(each) + ("!" if (frame.step, node, piece) == view.mark else "")
        for piece, each in zip(view.pieces, after[node])
    ]


def _grid(view: View, frame: StepView) -> list[list[str]]:
    """Return the wide table of a step, which has a column for each piece."""
    rows = [["rank", "sends", *map(str, view.pieces)]]
    for node in view.nodes:
        holds = _held(view, frame, frame.after, node) if frame.after else [""] * len(view.pieces)
        rows += _stacked(
            [label(view.topology, node)], _sends(view, frame, node), *([h] for h in holds)
        )
    return rows


def _changes(view: View, frame: StepView) -> list[list[str]]:
    """Return the narrow table of a step, which lists only the pieces that each node receives."""
    rows = [["rank", "sends", "then holds"]]
    for node in view.nodes:
        arriving = {send.landing for send in frame.sends if send.dst == node}
        pieces = {piece for span in arriving for piece in span}
        holds = zip(view.pieces, _held(view, frame, frame.after, node)) if frame.after else ()
        phrases = [
            f"{_pieces(piece for piece, _ in same)}: {same[0][1]}"
            for same in grouped((pair for pair in holds if pair[0] in pieces), lambda p: p[1])
        ]
        if (sends := _sends(view, frame, node)) or phrases:
            rows += _stacked([label(view.topology, node)], sends, _few(phrases))
    return rows


def _sends(view: View, frame: StepView, node: int) -> list[str]:
    """Describe what `node` sends, and what it receives from nodes that the table does not show."""

    def phrases(sends: Iterable[Send], word: str, peer: str) -> Iterator[str]:
        parcels = [
            (same[0], frozenset((send.pieces, send.landing) for send in same))
            for same in grouped(sends, lambda send: (send.lane, send.op, getattr(send, peer)))
        ]
        for same in grouped(parcels, lambda parcel: (parcel[0].lane, parcel[0].op, parcel[1])):
            (first, spans), peers = same[0], sorted(getattr(send, peer) for send, _ in same)
            ranks = ranges((each for each in peers if each < view.topology.ranks), 3)
            helpers = (label(view.topology, each) for each in peers if each >= view.topology.ranks)
            pieces, landing = (ranges(sorted(set().union(*end)), 3) for end in zip(*spans))
            place = f" as {landing}" if view.strip else ""
            lane = f" in lane {first.lane}" if len(view.lanes) > 1 else ""
            yield f"{first.op} {pieces} {word} {cells.listed([ranks, *helpers], 3)}{place}{lane}"

    sent = (send for send in frame.sends if send.src == node)
    got = (send for send in frame.sends if send.dst == node and send.src not in frame.before)
    return _few([*phrases(sent, "to", "dst")]) + _few(
        [f"({p})" for p in phrases(got, "from", "src")]
    )


def _pieces(numbers: Iterable[int]) -> str:
    listed = list(numbers)
    noun = "pieces" if len(listed) > 1 else "piece"
    return f"{noun} {ranges(listed, 3)}"


def _few(phrases: list[str]) -> list[str]:
    """Cut a long list of phrases short, and say how many are left out."""
    if len(phrases) <= _MOST_PHRASES + 1:
        return phrases
    return [*phrases[:_MOST_PHRASES], f"and {len(phrases) - _MOST_PHRASES:,} more"]


def _stacked(*columns: list[str]) -> list[list[str]]:
    return [list(row) for row in zip_longest(*columns, fillvalue="")]
