"""The types that a kept field can have, by the names under which a manifest stores them."""

import math
import re
from typing import Any

import pyarrow as pa

STRINGS = (pa.string(), pa.large_string(), pa.string_view())


def type_named(name: str) -> pa.DataType:
    if inner := re.fullmatch(r"list<(.*)>", name):
        return pa.list_(type_named(inner[1]))
    if zoned := re.fullmatch(r"timestamp\[(\w+), tz=(.*)\]", name):
        return pa.timestamp(zoned[1], zoned[2])
    if decimal := re.fullmatch(r"decimal128\((\d+), (\d+)\)", name):
        return pa.decimal128(int(decimal[1]), int(decimal[2]))
    return pa.type_for_alias(name)


def type_name(type: pa.DataType) -> str:
    """Raises TypeError for an object, whose keys may differ from one record to the next."""
    if pa.types.is_dictionary(type):
        return type_name(type.value_type)
    if pa.types.is_list(type) or pa.types.is_large_list(type) or pa.types.is_fixed_size_list(type):
        return f"list<{type_name(type.value_type)}>"
    name = "string" if type in STRINGS else str(type)
    try:
        type_named(name)
    except ValueError:
        raise TypeError(f"it holds {name[:100]}; name its parts, each as FIELD.PART") from None
    return name


def common_type(first: str, second: str) -> str:
    """The one that holds the values of both. Raises TypeError if they are of different kinds."""
    if first == second or "null" in (first, second):
        return second if first == "null" else first
    if first.startswith("list<") and second.startswith("list<"):
        return f"list<{common_type(first[5:-1], second[5:-1])}>"
    types = type_named(first), type_named(second)
    if all(map(pa.types.is_integer, types)):
        return "int64"
    if all(pa.types.is_integer(each) or pa.types.is_floating(each) for each in types):
        return "double"
    raise TypeError(f"it holds {second}")


def as_json(value: Any) -> Any:
    """A column's value as JSON can hold it: a date as text, and NaN as null."""
    if isinstance(value, list):
        return [as_json(each) for each in value]
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, str | int | None) else str(value)
