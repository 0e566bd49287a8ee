"""What `arb tune` prints."""

import itertools
import shlex
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path

from allreduce_bench.bench.results.folder import ENV
from allreduce_bench.bench.results.row import grouped
from allreduce_bench.bench.vendors.library import Forced
from allreduce_bench.collectives import ALLREDUCE, OUT_OF_PLACE
from allreduce_bench.plan.registry import VENDOR, is_forced
from allreduce_bench.render import cells
from allreduce_bench.render.sheet import Sheet, print_sheets, sheet
from allreduce_bench.render.terminal import tell
from allreduce_bench.studies.tune.check import Check
from allreduce_bench.studies.tune.evidence import REFERENCE
from allreduce_bench.studies.tune.findings import Findings
from allreduce_bench.studies.tune.gain import WORTHWHILE
from allreduce_bench.studies.tune.job import Tuning
from allreduce_bench.studies.tune.race import LAUNCHES
from allreduce_bench.studies.tune.trial import NOT_COMMUTING

# The launches that test tuning rules must match the rows that the rules came from in these
# columns. Each column is passed to `arb run` as the flag of the same name.
_REPEATED_COLUMNS = ("backend", "device", "topo", "mode", "collective", "dtype", "op", "transport")


def print_tuning(tuning: Tuning, has_table: bool) -> None:
    """Print the result of `arb tune`, and the commands that test any tuning rules still untested.

    If `has_table` is false, the tables are left out and the commands go to stderr.
    """
    if has_table:
        _print_summary(tuning)
    if tuning.pending_checks:
        say = print if has_table else tell
        say("\nTo check them in fresh launches, and write those that hold:")
        for line in _check_script(tuning):
            say(f"  {line}")
    sys.stdout.flush()
    if tuning.folder.earlier:
        tell(f"The files of the previous tuning are kept in {tuning.folder.earlier}")
    tell(f"Written: {tuning.folder.path / ENV}")


def _print_summary(tuning: Tuning) -> None:
    closing = [*tuning.files.report]
    for findings in tuning.findings:
        closing += findings.warnings(findings.advice.rules)
    if tuning.files.in_force:
        closing.append(f"To use them: . {shlex.quote(str(tuning.folder.path / ENV))}")
    sheets = (_sheet(findings, ranks) for findings in tuning.findings for ranks in findings.picks)
    print_sheets(sheets, tuning.notes)
    print_sheets((), ["", *closing])


def _check_script(tuning: Tuning) -> Iterator[str]:
    """Yield the lines of a shell script that tests the proposed tuning rules.

    The script runs the benchmark without and with the rules several times, and then gives the
    results to `arb tune --from`.
    """
    folder = tuning.folder.path
    yield f"for i in {' '.join(map(str, range(1, LAUNCHES + 1)))}; do"
    for check in tuning.pending_checks:
        command = _check_command(check, tuning.launcher, folder / "check")
        yield f"  {command}"
        yield f"  (. {shlex.quote(str(tuning.folder.check_env(check.ranks)))}; {command})"
    yield "done"
    runs = map(str, [*tuning.runs, folder / "check"])
    again = ["arb", "tune", "--from", *runs, "--out", str(folder)]
    if tuning.findings[0].chooser.assume_commutative:
        again.append("--assume-commutative")
    yield shlex.join(again)


def _check_command(check: Check, launcher: str | None, out: Path) -> str:
    """Return the `arb run` command for one of the launches that test the proposed tuning rules."""
    rows = [row for row in check.evidence.raced[check.ranks] if is_forced(row.algo)]
    first = rows[0]
    words = ["arb", "run", "--algo", REFERENCE, "--ranks", str(check.ranks)]
    for column in _REPEATED_COLUMNS:
        if values := ",".join(dict.fromkeys(getattr(row, column) for row in rows)):
            words += [f"--{column}", values]
    if first.placement == OUT_OF_PLACE:
        words.append("--out-of-place")
    words += ["--emulate", f"{first.rate_mbit:g}mbit"] if first.rate_mbit else ["--no-emulate"]
    words += ["--sizes", ",".join(map(cells.size, check.sizes)), "--label", check.label]
    command = shlex.join([*words, "--out", str(out)])
    if not launcher and (first.hosts or 1) > 1:
        launcher = "mpirun"
    return f"{launcher} … {command}" if launcher else command


def _sheet(findings: Findings, ranks: int) -> Sheet:
    """Return the table of `arb tune` for one rank count.

    Each line gives a size, the library's algorithm that was chosen for it, the speedup over the
    library's default, and whether a tuning rule was written.
    """
    evidence = findings.chooser.evidence
    picks = findings.picks[ranks]
    check = findings.checks.get(ranks)
    outcomes = check.outcomes() if check else {}
    lines = []
    for size in sorted({*picks, *outcomes}):
        contest, outcome = evidence.contests[ranks][size], outcomes.get(size)
        pick = check.ruled(size) if check else picks[size]
        raced = contest.gain(pick) if pick and size in picks else None
        default_us = outcome.default_us if outcome else contest.time_us(VENDOR)
        lines.append(
            {
                "size": cells.size(size),
                "algorithm": str(pick or "default"),
                "first gain": cells.ratio(raced.ratio if raced else None),
                "default": cells.duration(default_us),
                "tuned": cells.duration(outcome.tuned_us if outcome else None),
                "gain": cells.ratio(outcome.gain.ratio if outcome else None),
                "rule": _fate(findings, ranks, size, pick) if pick else "",
            }
        )
    notes = [
        *_checked(check),
        *_held_back(findings, ranks),
        *_unsound(findings, ranks),
        *_ours(findings, ranks),
        *findings.caveats(ranks),
    ]
    rows = [row for row in evidence.raced[ranks] if is_forced(row.algo)]
    return sheet(cells.heading(rows), lines, ("algorithm", "rule"), notes)


def _fate(findings: Findings, ranks: int, size: int, pick: Forced) -> str:
    """Return the status of the tuning rule that chooses the algorithm `pick` at this size.

    The status is "written", "not written", "unchecked", or "taken back" if the rule failed its
    test.
    """
    library = findings.chooser.evidence.library
    if not library.by_size:
        return "unchecked" if library.fits_a_rule(pick) else "not written"
    if not findings.checks[ranks].is_done:
        return "unchecked"
    rules = findings.advice.by_ranks().get(ranks, ())
    return "written" if any(rule.first <= size <= rule.last for rule in rules) else "taken back"


def _checked(check: Check | None) -> Iterator[str]:
    """Yield a footnote about the launches that tested the tuning rules, if there were any.

    The note reports a wrong or failed result, or else explains how the speedups were measured.
    """
    if check and (row := check.broken):
        yield f"Under the rules, {cells.size(row.bytes)} was {row.status}: {row.note}"
    elif check and check.outcomes():
        yield (
            "first gain is from the launches that chose the algorithm. "
            f"default, tuned and gain are from fresh launches. Our {REFERENCE} ran in each "
            "launch, and its time corrects the gain for changes in the machine's speed."
        )


def _spans(found: dict[int, float], sizes: Sequence[int]) -> str:
    """Describe the speedups in `found`, which is keyed by size, as in "1.20×–1.50× at 1K–64K"."""
    runs = ([*run] for held, run in itertools.groupby(sizes, found.__contains__) if held)
    where = ", ".join(cells.span([cells.size(size) for size in run]) for run in runs)
    ratios = [cells.ratio(ratio) for ratio in sorted(found.values())]
    return f"{cells.span(ratios)} at {where}"


def _held_back(findings: Findings, ranks: int) -> Iterator[str]:
    """Yield a note for each algorithm that was faster but got no tuning rule, with the reason."""
    for forced, gains in findings.held_back.get(ranks, {}).items():
        reason = findings.chooser.objection(forced, ranks)
        remedy = "; --assume-commutative writes it" if reason == NOT_COMMUTING else ""
        gain = _spans(gains, [*findings.picks[ranks]])
        yield f"{forced} would gain {gain} over the default, but {reason}{remedy}."


def _unsound(findings: Findings, ranks: int) -> Iterator[str]:
    """Yield a note for each of the library's algorithms that failed or gave a wrong result."""
    for forced, row in findings.chooser.evidence.unsound.items():
        if row.ranks == ranks:
            size = cells.size(row.bytes)
            yield f"{forced} is left out: at {size} it was {row.status}: {row.note}"


def _ours(findings: Findings, ranks: int) -> Iterator[str]:
    """Yield a note for each of arb's own algorithms that beats the library's best at some size."""
    evidence, sizes = findings.chooser.evidence, [*findings.picks[ranks]]
    rows = [row for row in evidence.raced[ranks] if row.algo != VENDOR and not is_forced(row.algo)]
    for same in grouped(rows, lambda row: (row.algo, row.transport)):
        algo, transport, found = same[0].algo, same[0].transport, {}
        measured = [size for size in sizes if size in {row.bytes for row in same}]
        for size in measured:
            best = max([1, *(gain.ratio for _, gain in evidence.standings(ranks, size))])
            gain = evidence.contests[ranks][size].gain(algo, transport)
            if gain and gain.low > best and gain.ratio >= WORTHWHILE * best:
                found[size] = gain.ratio / best
        if found:
            how = f"{algo!r}, transport={transport!r}"
            if same[0].topo != "full":
                how += f", topo={same[0].topo!r}"
            method = f".{same[0].collective}" if evidence.library.collective != ALLREDUCE else ""
            yield (
                f"Our {algo} on {transport} beats the library's best by {_spans(found, measured)}. "
                f"In Python: allreduce_bench.Allreduce(group, {how}){method}"
            )
