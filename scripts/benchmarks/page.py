"""This module writes tables into docs/performance.md, and leaves the prose round them alone.

Each part that it writes lies between two comments, which a reader of the page does not see:

    <!-- table SECTION on MACHINE -->
    <!-- end -->

A section that has not been measured yet has no machine. Each table ends with the command that gave
it. The page's own machine is described once, after `<!-- machine -->`, and a table from another
machine gets a line that says so. Other versions of the software make another machine.
"""

import platform
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from allreduce_bench.runtime import machine

from .harness import ROOT, Figure, is_thorough
from .peers import WHEELS

PATH = ROOT / "docs/performance.md"
HEADER = "| Case | Source | Figure | Target | Met |\n|---|---|---|---|---|"
_UP_TO_THE_END = r"(?P<body>(?:(?!<!--).*\n)*)<!-- end -->"
TABLE = re.compile(r"<!-- table (?P<section>\w+)(?: on (?P<machine>.+))? -->\n" + _UP_TO_THE_END)
MACHINE = re.compile(r"<!-- machine -->\n" + _UP_TO_THE_END)
_ELSEWHERE = "The machine for this table: "


def without_a_place(sections: Iterable[str]) -> list[str]:
    """Return the sections that the page has no markers for."""
    placed = {table["section"] for table in TABLE.finditer(PATH.read_text(encoding="utf-8"))}
    return [section for section in sections if section not in placed]


def row(figure: Figure) -> str:
    """Return a figure as a row of a Markdown table."""
    verdict = ""
    if figure.target:
        verdict = "yes" if figure.met else "**no**"
    cells = figure.case, figure.source, figure.value, figure.target, verdict
    return "| " + " | ".join(" ".join(cell.split()).replace("|", r"\|") for cell in cells) + " |"


def write(section: str, figures: Sequence[Figure], remark: str) -> None:
    """Replace the table of `section`, and make this machine the page's own.

    `remark`, which may be empty, follows the table's command.
    """
    here = this_machine()
    flags = "--thorough " if is_thorough() else ""

    def updated(table: re.Match[str]) -> str:
        if table["section"] == section:
            command = f"The command: `scripts/bench {flags}{section}`. {remark}".strip()
            body = "\n".join([HEADER, *map(row, figures), "", command])
            return _marked(f"table {section} on {here}", body)
        if not table["machine"]:
            return table[0]
        body = table["body"].partition(_ELSEWHERE)[0].strip()
        if table["machine"] != here:
            body += f"\n{_ELSEWHERE}{table['machine']}."
        return _marked(f"table {table['section']} on {table['machine']}", body)

    own = f"The machine, unless a table names another: {here}."
    text = TABLE.sub(updated, PATH.read_text(encoding="utf-8"))
    PATH.write_text(MACHINE.sub(lambda _: _marked("machine", own), text), encoding="utf-8")


def _marked(marker: str, body: str) -> str:
    return f"<!-- {marker} -->\n\n{body}\n\n<!-- end -->"


def _processor() -> str:
    """Describe this machine's processor.

    A virtual machine gives one name to several generations, which only the numbers tell apart.
    """
    name, numbers = machine.cpu_model(), []
    with suppress(OSError):
        text = Path("/proc/cpuinfo").read_text()
        numbers = re.findall(r"^(?:cpu family|model)\s*: (\d+)", text, re.MULTILINE)
    if len(numbers) >= 2:
        name += f" (family {numbers[0]}, model {numbers[1]})"
    return f"{name}, {machine.cores()} cores"


def this_machine() -> str:
    """Describe this machine's processor, and the software that the figures depend on."""
    versions = [f"Python {platform.python_version()}", f"torch {metadata.version('torch')}"]
    versions += [f"{library} {wheel.partition('==')[2]}" for library, wheel in WHEELS.items()]
    return f"{_processor()}; {', '.join(versions)}"
