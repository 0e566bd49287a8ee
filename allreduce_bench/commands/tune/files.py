"""tuning.env, and the files that it names."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench.bench.results.csv_file import output
from allreduce_bench.bench.vendors.library import Advice, Rule, Written, comments
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.commands.tune.findings import Findings
from allreduce_bench.render import cells

ENV = "tuning.env"
_EVERY_HOST = "Every host must find the files at that path: ranks that choose differently hang."


def write_files(every: Sequence[Findings], folder: Path) -> Written:
    """`every` has the findings for each collective."""
    library, folder = every[0].chooser.evidence.library, folder.resolve()
    advice = Advice(
        tuple(rule for findings in every for rule in findings.advice.rules),
        tuple(dict.fromkeys(line for findings in every for line in findings.advice.about)),
        {kind: f for findings in every for kind, f in findings.advice.throughout.items()},
    )
    written = library.write(advice, folder) if advice.rules else Written()
    if written.files and any(rule.hosts > 1 for rule in advice.rules):
        written = replace(written, remarks=(*written.remarks, _EVERY_HOST))
    lines = [*advice.about, *map(describe, advice.rules), *written.remarks, *status(every)]
    exports = (f"export {name}={shlex.quote(value)}\n" for name, value in written.variables.items())
    for name, text in {**written.files, ENV: comments(lines) + "".join(exports)}.items():
        with output(folder / name) as stream:
            stream.write(text)
    for name in set(library.files) - written.files.keys():  # of rules that were taken back
        (folder / name).unlink(missing_ok=True)
    return written


def describe(rule: Rule) -> str:
    last = f"below {cells.size(rule.last + 1)}" if rule.last % 2 else cells.size(rule.last)
    sizes = f"at {last}" if rule.first == rule.last else f"from {cells.size(rule.first)} to {last}"
    return f"On {rule.ranks} ranks{_of(rule.collective)}, {sizes}: {rule.forced}."


def _of(collective: Kind) -> str:
    return f", in {collective.title}" * (collective != ALLREDUCE)


def status(every: Sequence[Findings]) -> Iterator[str]:
    for findings in every:
        advice, library = findings.advice, findings.chooser.evidence.library
        of, throughout = _of(library.collective), advice.throughout.get(library.collective)
        if not advice.rules:
            nothing = "nothing" + " for it" * (len(every) > 1)
            yield f"{_why_none(findings)}{of}, so tuning.env sets {nothing}."
        for ranks in advice.by_ranks():
            check, where = findings.checks.get(ranks), f"for {ranks} ranks{of}{',' * bool(of)}"
            if not (check and check.is_done and (library.by_size or throughout)):
                yield f"The rules {where} have never been run."
            else:
                what = "The rules" if library.by_size else f"The choice of {throughout}"
                yield f"{what} {where} held in fresh launches, against the default."


def _why_none(findings: Findings) -> str:
    if findings.proposed.rules:
        return "No rule held in fresh launches"
    if findings.held_back:
        return "No algorithm that may be written beats the default"
    return "The default is already best"
