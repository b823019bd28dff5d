"""Check the options of `ingest`, and give each source its share of them."""

import codecs
import os
from collections.abc import Collection, Mapping, Sequence

from lmprep.errors import LmprepError, suggest
from lmprep.prep.conversations import TURNS_COLUMN
from lmprep.prep.corpus import OWN_COLUMNS, KeptField
from lmprep.storage.files import StrPath

Paths = StrPath | Sequence[StrPath] | Mapping[str, StrPath | Sequence[StrPath]]
BySource = str | Sequence[str] | Mapping[str, str | Sequence[str]]
Named = str | Sequence[str] | Mapping[str, StrPath]  # "NAME=VALUE", several, or a dict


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


def chat_fields_by_source(
    values: Sequence[str], text_values: Sequence[str], sources: Collection[str]
) -> Mapping[str, str]:
    """For the sources of conversations. A flag that names a source outranks one for all."""
    chats = {}
    named_chat, named_text = (
        {value.rpartition("=")[0] for value in each} for each in (values, text_values)
    )
    if both := named_chat & named_text:
        raise LmprepError(
            f"--chat and --text-field are both given for {min(both) or 'every source'}; "
            "give each its own sources, as in --chat SOURCE=FIELD"
        )
    for source, fields in by_source("--chat", values, sources).items():
        if fields and source not in named_text:
            if len(set(fields)) > 1 or "," in fields[0] or not fields[0].strip():
                raise LmprepError(f"--chat takes one field for {source!r}, such as messages")
            chats[source] = fields[0].strip()
    return chats


def check_column_name(flag: str, name: str, example: str) -> None:
    reserved = (*OWN_COLUMNS, TURNS_COLUMN, "repaired")
    if not name or name in reserved:
        raise LmprepError(
            f"{flag} cannot make a column named {name!r}: the names {', '.join(reserved)} "
            f"are lmprep's own. Give it another, as in {flag} {example}"
        )


def kept_fields_by_source(
    values: Sequence[str], sources: Collection[str]
) -> Mapping[str, dict[str, KeptField]]:
    """From "[SOURCE=]FIELD[:NAME]". A source's own fields come after those for all."""
    general = [value for value in values if "=" not in value]
    kept: dict[str, dict[str, KeptField]] = {source: {} for source in sources}
    for source, own in by_source("--keep-field", values, sources).items():
        for each in (each.strip() for value in [*general, *own] for each in value.split(",")):
            path, _, name = each.rpartition(":") if ":" in each else (each, "", each)
            check_column_name("--keep-field", path and name, f"{path or 'FIELD'}:input_{name}")
            field = KeptField(path=path, type="null")
            if kept[source].setdefault(name, field) != field:
                raise LmprepError(
                    f"--keep-field gives the name {name!r} to both {kept[source][name].path!r} and "
                    f"{path!r}; choose another with FIELD:NAME"
                )
    return kept


def all_of(conditions: Sequence[str]) -> str | None:
    """One condition for several of --where."""
    if not all(condition.strip() for condition in conditions):
        raise LmprepError("--where is empty; give a condition, such as 'score >= 3'")
    several = " AND ".join(f"({condition})" for condition in conditions)
    return conditions[0] if len(conditions) == 1 else several or None
