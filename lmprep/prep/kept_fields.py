"""The fields that `ingest` reads beside the text, for --keep-field and --where, and their types.

A field starts with the type "null", and takes the type of the first value that is seen. If a wider
one turns up later, such as 3.5 after 3, its source is read again.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from typing import NamedTuple

from lmprep.errors import LmprepError, suggest
from lmprep.prep.corpus import CorpusSource, KeptField, ReadSettings
from lmprep.prep.file_names import COLUMNAR
from lmprep.prep.inputs.archives import unpacked
from lmprep.prep.readers.base import SAMPLE_RECORDS, FileSection, InputFile, WiderTypeError
from lmprep.prep.readers.fields import quoted_names, top_name
from lmprep.prep.readers.registry import field_names, read_records
from lmprep.progress import note

_SAMPLE_FILES = 8
_FIXED_FIELDS = (*COLUMNAR, "csv", "tsv", "wet")  # every record of a file has the same ones


class _Findings(NamedTuple):
    settings: ReadSettings
    names: list[str]  # of the fields at the top of the records

    def field(self, path: str) -> KeptField | None:
        return next((f for f in self.settings.read_fields.values() if f.path == path), None)

    def has(self, path: str) -> bool:
        field = self.field(path)
        return field is not None and (field.type != "null" or path in self.names)


def widened(settings: ReadSettings, wider: KeptField) -> ReadSettings:
    def each(fields: Mapping[str, KeptField]) -> dict[str, KeptField]:
        return {name: wider if f.path == wider.path else f for name, f in fields.items()}

    return settings.changed(
        kept_fields=each(settings.kept_fields), where_fields=each(settings.where_fields)
    )


def with_field_types(
    sources: Mapping[str, CorpusSource],
    files: Mapping[str, Sequence[InputFile]],
    stored: Mapping[str, CorpusSource],
) -> dict[str, CorpusSource]:
    """`sources` with the types of their fields. A field that no source has is an error."""
    settings = {name: source.settings for name, source in sources.items()}
    found: dict[str, _Findings] = {}
    for name, now in settings.items():
        if name in stored and _same_request(before := stored[name].settings, now):
            same = now.changed(kept_fields=before.kept_fields, where_fields=before.where_fields)
            found[name] = _Findings(same, _paths(same))
        elif now.kept_fields or now.where:
            found[name] = _without_own_columns(_look(files[name], _with_where_fields(now)))
    for path in dict.fromkeys(path for each in found.values() for path in _paths(each.settings)):
        if not any(each.has(path) for each in found.values()):
            found |= _search(path, {n: f for n, f in found.items() if f.field(path)}, files)
    settings |= {name: each.settings for name, each in found.items()}
    return {name: source.changed(settings=settings[name]) for name, source in sources.items()}


def _paths(settings: ReadSettings) -> list[str]:
    return [field.path for field in settings.read_fields.values()]


def _untyped(settings: ReadSettings) -> list[str]:
    return [field.path for field in settings.read_fields.values() if field.type == "null"]


def _same_request(before: ReadSettings, now: ReadSettings) -> bool:
    paths = [{name: f.path for name, f in s.kept_fields.items()} for s in (before, now)]
    return paths[0] == paths[1] and before.where == now.where


def _with_where_fields(settings: ReadSettings) -> ReadSettings:
    if not settings.where:
        return settings
    from lmprep.prep.curation.expressions import Expression  # loads polars

    names = Expression.parse(settings.where, "--where").columns
    fields = [name for name in names if name != "text" and name not in settings.kept_fields]
    return settings.changed(where_fields={n: KeptField(path=n, type="null") for n in fields})


def _without_own_columns(found: _Findings) -> _Findings:
    """A name such as `source` or `words` means the input's field only if the input has one."""
    if not (fields := found.settings.where_fields):
        return found
    from lmprep.prep.curation.columns import column_names  # loads polars

    own = column_names([]) - {"split"}
    fields = {name: f for name, f in fields.items() if found.has(name) or name not in own}
    return _Findings(found.settings.changed(where_fields=fields), found.names)


def _with_records(files: Iterable[InputFile]) -> Iterator[InputFile]:
    for file in files:
        yield from (member for member in unpacked(file, []) if member.format != "text")


def _learn_types(file: InputFile, settings: ReadSettings, records: float) -> ReadSettings:
    while _untyped(settings):
        try:
            batches = read_records(FileSection(file), settings)
            next((b for b in batches if b.first_row + len(b.values) >= records), None)
            break
        except WiderTypeError as error:
            settings = widened(settings, error.field)
    return settings


def _look(
    files: Iterable[InputFile], settings: ReadSettings, sought: str | None = None
) -> _Findings:
    """At the start of the first files; or, for the field `sought`, as far as it takes."""
    found = _Findings(settings, [])
    for number, file in enumerate(_with_records(files), 1):
        names: list[str] = []
        with suppress(LmprepError):  # a faulty file is reported, or skipped, when it is read
            names = field_names(file, settings) or []
        found.names.extend(name for name in names if name not in found.names)
        if file.format not in COLUMNAR or any(top_name(p, names) for p in _untyped(found.settings)):
            whole = sought and (file.format not in _FIXED_FIELDS or top_name(sought, names))
            records = float("inf") if whole else SAMPLE_RECORDS
            found = _Findings(_learn_types(file, found.settings, records), found.names)
        if all(map(found.has, [sought] if sought else _paths(settings))):
            break
        if not sought and number == _SAMPLE_FILES:
            break
    return found


def _search(
    path: str, asking: dict[str, _Findings], files: Mapping[str, Sequence[InputFile]]
) -> dict[str, _Findings]:
    """The first source that has a field which no source's first records have."""
    names = list(dict.fromkeys(name for found in asking.values() for name in found.names))
    advice = f"the first records have {quoted_names(names)}; {suggest(path, names)}"
    if any(file.format not in (*_FIXED_FIELDS, "text") for name in asking for file in files[name]):
        note(f"Looking through all the records for the field {path!r}: {advice}")
    for name, before in asking.items():
        if (found := _look(files[name], before.settings, path)).has(path):
            return {name: found._replace(names=found.names + before.names)}
    kept = any(f.path == path for s in asking.values() for f in s.settings.kept_fields.values())
    flag = "--keep-field" if kept else "--where"
    raise LmprepError(f"{flag} names {path!r}, but no input has such a field: {advice}")
