"""The lines of `arb doctor`."""

import textwrap
from collections import Counter
from collections.abc import Iterable

from rich.console import Console
from rich.text import Text

from allreduce_bench.render.sheet import shown
from allreduce_bench.studies.doctor.trials import Checkup

_STYLES = {"ok": "green", "absent": "dim", "warning": "yellow", "failed": "bold red"}
_NAME, _STATUS = 15, 9  # the widths of these two columns, in characters


def print_verdicts(verdicts: Iterable[tuple[str, Checkup]]) -> Counter[str]:
    """Print each check's result as it arrives, and then the totals.

    Return how many checks ended with each status.
    """
    console, counts = Console(), Counter[str]()
    # Paths and flags stay whole, so that they can be pasted.
    wrapper = textwrap.TextWrapper(
        max(20, console.width - _NAME - _STATUS), break_long_words=False, break_on_hyphens=False
    )
    for name, (status, text, fix) in verdicts:
        counts[status] += 1
        lines = wrapper.wrap(shown(text)) + wrapper.wrap(fix and f"Fix: {shown(fix)}")
        body = f"\n{' ' * (_NAME + _STATUS)}".join(lines)
        head = name.ljust(_NAME), (status.ljust(_STATUS), _STYLES[status])
        console.print(Text.assemble(*head, body), soft_wrap=True)
    totals = ", ".join(f"{status}: {counts[status]}" for status in _STYLES if counts[status])
    console.print(Text(f"\n{'Something' if counts['failed'] else 'Nothing'} is broken ({totals})."))
    return counts
