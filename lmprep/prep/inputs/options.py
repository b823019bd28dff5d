"""Check the options of `ingest`, and give each source its share of them."""

import codecs
import os
from collections.abc import Collection, Mapping, Sequence
from typing import Any, get_args

from lmprep.errors import LmprepError, suggest
from lmprep.storage.files import StrPath

Paths = StrPath | Sequence[StrPath] | Mapping[str, StrPath | Sequence[StrPath]]
BySource = str | Sequence[str] | Mapping[str, str | Sequence[str]]


def as_list(values: Paths | None) -> list[str]:
    """One value or several, as strings. A dict gives NAME=VALUE for each of its values."""
    if values is None:
        return []
    if isinstance(values, Mapping):
        if bad := [name for name in values if not name or {"=", "/"} & set(name)]:
            raise LmprepError(f"{bad[0]!r} cannot name a source; choose a name without = and /")
        return [f"{name}={each}" for name, value in values.items() for each in as_list(value)]
    several = [values] if isinstance(values, str | os.PathLike) else values
    return [os.fspath(value) for value in several]


def check_choice(flag: str, value: str, choices: Any) -> None:
    """`choices` is a Literal type."""
    if value not in get_args(choices):
        raise LmprepError(f"unknown {flag} {value!r}; {suggest(str(value), get_args(choices))}")


def check_encoding(name: str) -> str:
    """Python's own name for a text encoding."""
    try:
        b"a".decode(name, "replace")
    except (LookupError, UnicodeError):
        raise LmprepError(
            f"unknown --encoding {name!r}; use a name such as utf-8, utf-16, cp1252, cp1251, "
            "latin-1, gbk or shift_jis"
        ) from None
    return codecs.lookup(name).name.removesuffix("-sig")


def by_source(flag: str, values: Sequence[str], sources: Collection[str]) -> dict[str, list[str]]:
    """Each source's values of a "[SOURCE=]VALUE" option. Its own replace those for all."""
    general: list[str] = []
    own: dict[str, list[str]] = {}
    for value in values:
        source, equals, rest = value.rpartition("=")
        if not equals:
            general.append(value)
        elif source in sources:
            own.setdefault(source, []).append(rest)
        else:
            raise LmprepError(
                f"{flag} names {source!r}, which is no source; {suggest(source, sources)}"
            )
    return {source: own.get(source, general) for source in sources}


def text_fields_by_source(
    values: Sequence[str], sources: Collection[str]
) -> Mapping[str, list[str]]:
    fields = {
        source: [field.strip() for value in given for field in value.split(",")]
        for source, given in by_source("--text-field", values, sources).items()
    }
    if any("" in names for names in fields.values()):
        raise LmprepError("--text-field has an empty name; write it like body or title,body")
    return fields
