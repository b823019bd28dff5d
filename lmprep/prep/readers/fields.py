"""Which fields of a record hold its text, and how they make one document."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from lmprep.errors import LmprepError, suggest
from lmprep.prep.conversations import Conversation

_LAYOUTS = (["text"], ["content"], ["translation"], ["question", "answers"], ["question", "answer"])
STRING_END = "\x1e"  # between a record's strings, when all of them are taken
_ABSENT = object()
_TEXT, _TEXT_OR_NULL = (str, bytes), (str, bytes, type(None))
_TYPE_NAMES = {bool: "a boolean", int: "a number", float: "a number", dict: "an object"}


@dataclass(frozen=True, slots=True)
class Fault:
    """Stands in for a record that gives no text."""

    reason: str
    detail: str
    place: str = ""  # "line 5" or "row 4"

    def at(self, place: str) -> "Fault":
        return Fault(self.reason, self.detail, place)


# Bytes are valid UTF-8, and a str may hold lone surrogates. `read_records` gives no `Conversation`.
Value = str | bytes | None | Fault | Conversation


def detect_fields(names: Iterable[str]) -> list[str] | None:
    """The text fields among `names`, if it is plain which they are."""
    names = list(names)
    for layout in _LAYOUTS:
        found = [
            [wanted] if wanted in names else [n for n in names if n.strip().lower() == wanted]
            for wanted in layout
        ]
        if all(found):
            return [name for [name] in found] if all(len(n) == 1 for n in found) else None
    return None


def quoted_names(names: Iterable[str]) -> str:
    shown = [repr(name[:60]) for name in names]
    more = f" and {len(shown) - 30} more" if len(shown) > 30 else ""
    return ", ".join(shown[:30]) + more or "none"


def top_name(path: str, names: Iterable[str]) -> str | None:
    """The field among `names` that `path` starts with. A name may itself hold dots."""
    starts = [name for name in names if path == name or path.startswith(f"{name}.")]
    return max(starts, key=len, default=None)


def no_such_field(shown: str, path: str, names: Sequence[str]) -> LmprepError:
    return LmprepError(
        f"{shown} has no field {path!r}, which holds the text of its source; it has "
        f"{quoted_names(names)}. Pass --text-field ({suggest(path, names).rstrip('?')}), "
        "make this file a source of its own, or leave it out with --ignore"
    )


def describe(value: object) -> str:
    return "null" if value is None else _TYPE_NAMES.get(type(value), f"a {type(value).__name__}")


def leaves(value: Any) -> Iterator[Any]:
    """What nested lists and objects hold, in stored order. A stack, as nesting may be deep."""
    stack = [value]
    while stack:
        item = stack.pop()
        if isinstance(item, dict):
            stack.extend(reversed(item.values()))
        elif isinstance(item, list):
            stack.extend(reversed(item))
        else:
            yield item


def _lookup(record: dict[str, Any], path: str) -> tuple[Any, bool]:
    """The value at `path`, and whether the path went through a list or a `*` to gather it."""
    if path in record:
        return record[path], False
    found: list[Any] = [record]
    gathered = False
    for step in path.split("."):
        inner: list[Any] = []
        for value in found:
            if value is None:
                inner.append(None)
            elif step == "*":
                inner.append(value)
                gathered = True
            elif isinstance(value, dict):
                inner += [value[step]] if step in value else []
            elif isinstance(value, list) and step.isdecimal():
                inner += value[int(step) : int(step) + 1]
            elif isinstance(value, list):
                items = [item[step] for item in value if isinstance(item, dict) and step in item]
                inner += items if value else [""]
                gathered = True
        found = inner
    if not found:
        return _ABSENT, False
    return (found, True) if gathered else (found[0], False)


def value_at(record: Any, path: str) -> Any:
    """None if it is absent, or if the record is no object."""
    value = _lookup(record, path)[0] if isinstance(record, dict) else None
    return None if value is _ABSENT else value


class TextFields:
    """Makes a record's document. With no paths, every string in the record is taken."""

    def __init__(self, paths: Sequence[str]) -> None:
        self.paths = list(paths)
        names = [path.lower() for path in paths]
        self._strip = names in _LAYOUTS[2:]
        self._objects_allowed = names not in _LAYOUTS[:2]

    def lacking(self, records: Sequence[dict[str, Any]]) -> list[str]:
        """The paths that none of `records` has."""
        return [p for p in self.paths if all(_lookup(r, p)[0] is _ABSENT for r in records)]

    def may_hide_records(self, record: dict[str, Any]) -> bool:
        """For a record that gives no text: whether a list in it could hold the real ones."""
        return any(isinstance(value, list) for value in record.values())

    def text_of(self, record: dict[str, Any]) -> Value:
        if not self.paths:
            return self._join([record]) or ""
        found = {path: _lookup(record, path) for path in self.paths}
        values = [value for value, _ in found.values() if value is not _ABSENT]
        if not values:
            return Fault("missing", f"no field {self.paths[0]!r}; it has {quoted_names(record)}")
        if len(found) == 1 and isinstance(values[0], _TEXT_OR_NULL):
            return values[0]
        for path, (value, gathered) in found.items():
            if value is not _ABSENT and (fault := self._check_type(path, value, gathered)):
                return fault
        return self._join(values) if any(value is not None for value in values) else None

    def _check_type(self, path: str, value: Any, gathered: bool) -> Fault | None:
        if isinstance(value, _TEXT_OR_NULL):
            return None
        held = [leaf for leaf in leaves(value) if leaf is not None]
        if held and not any(isinstance(leaf, _TEXT) for leaf in held):
            return Fault("wrong_type", f"{path!r} holds {describe(held[0])}, not a string")
        is_object = isinstance(value, dict) and self._objects_allowed
        if gathered or is_object or len(self.paths) > 1 or self._strip:
            return None
        return Fault(
            "wrong_type",
            f"{path!r} is {describe(value)}, not a string (--text-field '{path}.*' would join it)",
        )

    def _join(self, values: list[Any]) -> str:
        parts = (
            leaf.decode() if isinstance(leaf, bytes) else leaf
            for leaf in leaves(values)
            if isinstance(leaf, _TEXT)
        )
        joint = "\n" if self.paths else STRING_END
        return joint.join(filter(None, map(str.strip, parts) if self._strip else parts))
