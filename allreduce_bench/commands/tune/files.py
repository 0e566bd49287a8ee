"""tuning.env, and the files that it names."""

import shlex
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from allreduce_bench.commands.tune.findings import Findings
from allreduce_bench.render import cells
from allreduce_bench.results.csv_file import output
from allreduce_bench.vendors.library import Rule, Written, comments

ENV = "tuning.env"
_EVERY_HOST = "Every host must find the files at that path: ranks that choose differently hang."


def write_files(findings: Findings, folder: Path) -> Written:
    library, advice, folder = findings.chooser.evidence.library, findings.advice, folder.resolve()
    written = library.write(advice, folder) if advice.rules else Written()
    if written.files and any(rule.hosts > 1 for rule in advice.rules):
        written = replace(written, remarks=(*written.remarks, _EVERY_HOST))
    lines = [*advice.about, *map(describe, advice.rules), *written.remarks, *status(findings)]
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
    return f"On {rule.ranks} ranks, {sizes}: {rule.forced}."


def status(findings: Findings) -> Iterator[str]:
    advice, by_size = findings.advice, findings.chooser.evidence.library.by_size
    if not advice.rules:
        yield f"{_why_none(findings)}, so tuning.env sets nothing."
    for ranks in advice.by_ranks():
        check = findings.checks.get(ranks)
        if not (check and check.is_done and (by_size or advice.throughout)):
            yield f"The rules for {ranks} ranks have never been run."
        else:
            what = "The rules" if by_size else f"The choice of {advice.throughout}"
            yield f"{what} for {ranks} ranks held in fresh launches, against the default."


def _why_none(findings: Findings) -> str:
    if findings.proposed.rules:
        return "No rule held in fresh launches"
    if findings.held_back:
        return "No algorithm that may be written beats the default"
    return "The default is already best"
