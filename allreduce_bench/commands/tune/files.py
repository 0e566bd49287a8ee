"""tuning.env, and the files that it names."""

import itertools
import shlex
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from allreduce_bench.bench.results.folder import ENV
from allreduce_bench.bench.results.writing import write_file
from allreduce_bench.bench.vendors.library import Advice, Rule, Written, comments
from allreduce_bench.collectives import ALLREDUCE, Kind
from allreduce_bench.commands.tune.findings import Findings
from allreduce_bench.render import cells

_EVERY_HOST = "Every host must find the files at that path: ranks that choose differently hang."


class TuningFolder:
    """The folder that gets tuning.env and the rules files. What it held before is never lost."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.earlier: Path | None = None  # where the files that were replaced are kept
        self._own: dict[str, bytes] = {}  # what this command wrote last

    def write(self, every: Sequence[Findings]) -> Written:
        """Write the files for the findings of each collective."""
        written, env = _compose(every, self.path.resolve())
        new = {name: text.encode() for name, text in {**written.files, ENV: env}.items()}
        paths = (self.path / name for name in (ENV, *every[0].chooser.evidence.library.files))
        old = {path.name: path.read_bytes() for path in paths if path.is_file()}
        if old and old not in (new, self._own):
            self._keep(old)
        for name, content in new.items():
            write_file(self.path / name, content)
        for name in old.keys() - new.keys():  # the files of rules that were taken back
            (self.path / name).unlink()
        self._own = new
        return written

    def _keep(self, files: dict[str, bytes]) -> None:
        folders = (self.path / f"earlier-{number}" for number in itertools.count(1))
        self.earlier = next(folder for folder in folders if not folder.exists())
        for name, content in files.items():
            write_file(self.earlier / name, content)


def _compose(every: Sequence[Findings], folder: Path) -> tuple[Written, str]:
    """Return the library's files and variables, and the text of tuning.env."""
    library = every[0].chooser.evidence.library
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
    return written, comments(lines) + "".join(exports)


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
