"""Tables for a terminal, Markdown and LaTeX. A cell is always text, never markup."""

import re
from collections.abc import Callable, Sequence
from typing import NamedTuple

from lmprep.progress import printable

_LATEX = {
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "[": "{[}",  # after a row's end, these two would be read as its options
    "*": "{*}",
} | {character: "\\" + character for character in "&%$#_{}"}


class Table(NamedTuple):
    """Names in the first column, figures in the rest."""

    headers: Sequence[str]
    rows: Sequence[Sequence[object]]
    title: str = ""


def cell_text(value: object) -> str:
    return f"{value:,}" if type(value) is int else printable(str(value))


def figure(value: float | None) -> str:
    return "-" if value is None else f"{value:.4f}"


def _lines(table: Table, escape: Callable[[str], str], joint: str) -> list[str]:
    cells = ([" ".join(cell_text(v).split()) for v in row] for row in [table.headers, *table.rows])
    return [joint.join(map(escape, row)) for row in cells]


def _escape_markdown(text: str) -> str:
    return re.sub(r"[\\`*_\[\]<>|&~$]", r"\\\g<0>", text)


def _escape_latex(text: str) -> str:
    return text.translate(str.maketrans(_LATEX))


def markdown(table: Table) -> str:
    head, *rows = _lines(table, _escape_markdown, " | ")
    rule = " | ".join([":--", *["--:"] * (len(table.headers) - 1)])
    body = "".join(f"| {line} |\n" for line in [head, rule, *rows])
    return f"**{_escape_markdown(table.title)}**\n\n{body}"


def latex(table: Table) -> str:
    """Needs the booktabs package."""
    head, *rows = (rf"{line} \\" for line in _lines(table, _escape_latex, " & "))
    lines = [
        r"\begin{table}",
        r"\centering",
        rf"\caption{{{_escape_latex(table.title)}}}",
        rf"\begin{{tabular}}{{l{'r' * (len(table.headers) - 1)}}}",
        r"\toprule",
        head,
        r"\midrule",
        *rows,
        r"\bottomrule",
        r"\end{tabular}",
        r"\end{table}",
    ]
    return "\n".join(lines) + "\n"
