"""Typed plain data: what recipes, plans, manifests and receipts are made of."""

import json
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field


class Record(BaseModel):
    """Frozen plain data. An unknown key or a wrong type raises ValueError.

    Values take their declared type, and hashes depend on that: 0 becomes 0.0 where a float is due.
    """

    model_config = ConfigDict(extra="forbid", frozen=True, defer_build=True)

    @classmethod
    def from_json(cls, text: bytes | str) -> Self:
        return cls.model_validate(json.loads(text))

    def plain(self) -> dict[str, Any]:
        return self.model_dump(mode="json")

    def to_json(self) -> str:
        """Through `json`, which keeps file names that are not UTF-8."""
        return json.dumps(self.plain())

    def changed(self, **fields: Any) -> Self:
        return self.model_copy(update=fields)


def added(default: Any, **options: Any) -> Any:
    """A field that a released format lacks. It is not stored while it has its default.

    So earlier folders keep their bytes and hashes, and their work is not redone.
    """
    return Field(default=default, exclude_if=lambda value: value == default, **options)
