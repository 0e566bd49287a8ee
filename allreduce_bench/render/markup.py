"""Sheets as Markdown and as LaTeX. Whatever users wrote stays text in both."""

import re
from collections.abc import Iterable, Iterator

from allreduce_bench.render.sheet import Sheet, printable

_MARKDOWN = re.compile(r"[\\`*_|<>\[\]&~$#]|^[-+]|(?<=^\d)[.)](?= )")
_LATEX = str.maketrans(
    {c: "\\" + c for c in "&%$#_{}"}
    | {c: f"{{{c}}}" for c in "[]*"}  # after \\ or a rule, these would start an argument
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "-": "-{}",
        "µ": r"$\mu$",
        "×": r"$\times$",
        "±": r"$\pm$",
        "·": r"$\cdot$",
        "–": "--",
        "…": r"\ldots{}",
    }
)


def markdown(sheets: Iterable[Sheet]) -> Iterator[str]:
    def text(plain: str) -> str:
        return _MARKDOWN.sub(r"\\\g<0>", printable(plain))

    def line(values: Iterable[str]) -> str:
        return f"| {' | '.join(values)} |\n"

    for one in sheets:
        for number, title in enumerate(one.title):
            yield f"{text(title)}\n\n" if number else f"**{text(title)}**\n\n"
        if one.lines:
            yield line(map(text, one.columns))
            yield line("---:" if numeric else "---" for numeric in one.numeric)
            yield from (line(map(text, values)) for values in one.lines)
            yield "\n"
        yield from (f"{text(note)}\n\n" for note in one.notes)


def latex(sheets: Iterable[Sheet]) -> Iterator[str]:
    def text(plain: str) -> str:
        return re.sub(r"-\{\}(?!-)", "-", printable(plain).translate(_LATEX))

    def line(values: Iterable[str]) -> str:
        return f"    {' & '.join(map(text, values))} \\\\\n"

    yield "% Needs \\usepackage{booktabs}.\n"
    for one in sheets:
        yield "\\begin{table}\n  \\centering\\small\n"
        yield f"  \\caption{{{text('. '.join(one.title))}}}\n"
        if one.lines:
            alignment = "".join("r" if numeric else "l" for numeric in one.numeric)
            yield f"  \\begin{{tabular}}{{{alignment}}}\n    \\toprule\n"
            yield line(one.columns) + "    \\midrule\n"
            yield from map(line, one.lines)
            yield "    \\bottomrule\n  \\end{tabular}\n"
        yield from (f"  \\par{{\\footnotesize {text(note)}\\par}}\n" for note in one.notes)
        yield "\\end{table}\n"
