"""Typed plain data: what manifests and receipts are made of.

msgspec, not pydantic, whose import alone would be a tenth of an `ingest` of 300 MB. A constructor
checks nothing, so values from a caller go through `checked`.
"""

import json
from typing import Any, Self

import msgspec


def _to_plain(value: Any) -> Any:
    """Recipe tables, and NumPy's scalars or other stand-ins for a plain type."""
    if hasattr(value, "model_dump"):
        return value.model_dump(mode="json")
    if hasattr(value, "item"):
        return value.item()
    for kind in str, int, float:
        if isinstance(value, kind):
            return kind(value)
    if hasattr(value, "__float__"):
        return float(value)
    raise TypeError(f"cannot store a {type(value).__name__}")


def _from_plain(kind: Any, value: Any) -> Any:
    return kind.model_validate(value)


class Record(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    """Frozen plain data. Reading raises ValueError for an unknown key or a wrong type."""

    @classmethod
    def from_plain(cls, stored: Any) -> Self:
        try:
            return msgspec.convert(stored, cls, strict=False, dec_hook=_from_plain)
        except msgspec.ValidationError as error:  # not a ValueError in msgspec 0.19
            raise ValueError(str(error)) from None

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        return cls.from_plain(json.loads(text))

    def plain(self) -> dict[str, Any]:
        stored: dict[str, Any] = msgspec.to_builtins(self, enc_hook=_to_plain)
        return stored

    def to_json(self) -> str:
        return json.dumps(self.plain())

    def checked(self) -> Self:
        """As it would be read back. Hashes depend on that: 0 becomes 0.0 where a float is due."""
        return self.from_plain(self.plain())

    def changed(self, **fields: Any) -> Self:
        return msgspec.structs.replace(self, **fields)
