"""The pieces of the page. Each takes plain text, escapes it, and returns HTML."""

from collections.abc import Mapping
from html import escape
from importlib.resources import files
from typing import NewType

from lmprep.tables import Table, cell_text

Html = NewType("Html", str)

GENERATOR = '<meta name="generator" content="lmprep">'

_WIDE_CHARACTERS = 70  # a table with longer lines gets a whole row of the page


def _tag(name: str, value: object) -> str:
    return f"<{name}>{escape(cell_text(value))}</{name}>"


def facts(values: Mapping[str, object]) -> Html:
    pairs = (f"<div>{_tag('dt', name)}{_tag('dd', value)}</div>" for name, value in values.items())
    return Html(f"<dl>{''.join(pairs)}</dl>")


def table(content: Table) -> Html:
    head = "".join(_tag("th", header) for header in content.headers)
    body = "".join(f"<tr>{''.join(_tag('td', v) for v in row)}</tr>" for row in content.rows)
    columns = zip(content.headers, *content.rows, strict=True)
    width = sum(2 + max(len(cell_text(value)) for value in column) for column in columns)
    kind = "wide" if width > _WIDE_CHARACTERS else "table"
    return Html(
        f'<figure class="{kind}">{_tag("h3", content.title)}<div class="scroll"><table>'
        f"<thead><tr>{head}</tr></thead><tbody>{body}</tbody></table></div></figure>"
    )


def chart(title: str, svg: Html, colours: Mapping[str, str], remark: str = "") -> Html:
    keys = "".join(
        f'<li><i style="background:{colour}"></i>{_tag("span", name)}</li>'
        for name, colour in colours.items()
    )
    return Html(
        f'<figure class="chart">{_tag("h3", title)}{svg}<ul class="legend">{keys}</ul>'
        f"{_tag('p', remark) if remark else ''}</figure>"
    )


def remark(text: str) -> Html:
    return Html(f'<figure class="wide">{_tag("p", text)}</figure>')


def listing(title: str, text: str) -> Html:
    return Html(f'<figure class="wide">{_tag("h3", title)}{_tag("pre", text)}</figure>')


def section(title: str, *figures: Html) -> Html:
    return Html(f'<section>{_tag("h2", title)}<div class="grid">{"".join(figures)}</div></section>')


def page(title: str, body: list[Html]) -> str:
    style = files("lmprep.tools.report").joinpath("style.css").read_text()
    return "\n".join(
        [
            f'<!doctype html>\n<html lang="en"><head><meta charset="utf-8">{GENERATOR}',
            '<meta name="viewport" content="width=device-width, initial-scale=1">',
            f"{_tag('title', title)}<style>{style}</style></head><body>{_tag('h1', title)}",
            *body,
            "</body></html>\n",
        ]
    )
