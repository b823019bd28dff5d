"""A recipe as plain tables: reading the file, laying `--set` over it, and writing TOML."""

import json
import re
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmprep.curriculum.recipe.settings import BUDGET_KEYS
from lmprep.errors import LmprepError

Table = dict[str, Any]


class RecipeError(LmprepError):
    """All that is wrong with a recipe. Each fault starts with its key."""

    def __init__(self, path: Path, faults: Sequence[str]) -> None:
        count = "1 fault" if len(faults) == 1 else f"{len(faults)} faults"
        super().__init__("\n  ".join([f"{path} has {count}:", *faults]))
        self.path, self.faults = path, list(faults)

    def __reduce__(self) -> tuple[Any, ...]:
        return RecipeError, (self.path, self.faults)


def key_text(*parts: str | int) -> str:
    """A key as `--set` takes it: phase[0].weights."my source"."""
    text = ""
    for part in parts:
        if isinstance(part, int):
            text += f"[{part}]"
        else:
            text += "." + (part if re.fullmatch(r"[A-Za-z0-9_-]+", part) else value_text(part))
    return text.removeprefix(".")


def value_text(value: Any) -> str:
    """A value as TOML."""
    if value is None:
        return "unset"
    if isinstance(value, dict):
        pairs = ", ".join(f"{key_text(key)} = {value_text(item)}" for key, item in value.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_text, value))}]"
    if isinstance(value, float):
        return repr(value).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def read_table(path: Path) -> Table:
    if not path.is_file():
        problem = "is a folder, not a recipe" if path.is_dir() else "does not exist"
        raise LmprepError(f"{path} {problem}; write a recipe with `lmprep init SHARDS -o FILE`")
    try:
        return tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise LmprepError(f"{path} is not valid TOML: {error}") from None


def inner_table(table: Any, *keys: str) -> Table:
    """The table under `keys` in an unchecked recipe, or an empty one."""
    for key in keys:
        table = table.get(key) if isinstance(table, dict) else None
    return table if isinstance(table, dict) else {}


def merged(under: Table, over: Table) -> Table:
    """`over` laid on `under`, key by key through nested tables."""
    both = under | over
    for key in under.keys() & over.keys():
        if isinstance(under[key], dict) and isinstance(over[key], dict):
            both[key] = merged(under[key], over[key])
    return both


def _parse_override(override: str) -> tuple[list[str], Any]:
    part = r'"[^"]*"|[^\s".=\[\]]+'
    match = re.fullmatch(rf"\s*((?:{part})(?:\.(?:{part})|\[\d+\])*)\s*=(.*)", override, re.DOTALL)
    if not match:
        raise LmprepError(f"cannot read --set {override!r}; write it like --set train.steps=100")
    keys = [key.strip('"') for key in re.findall(part, match[1])]
    text = match[2].strip()
    try:
        return keys, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return keys, text or None  # a bare word is a string, and nothing unsets the key


def apply_overrides(table: Table, overrides: Sequence[str]) -> None:
    """Set each KEY=VALUE in `table`. A budget replaces the file's, whatever its unit."""
    if isinstance(overrides, str):
        raise LmprepError(f"overrides is a list of KEY=VALUE strings; pass [{overrides!r}]")
    parsed = [_parse_override(override) for override in overrides]
    budgets = [["train", key] for key in BUDGET_KEYS]
    if any(keys in budgets for keys, _ in parsed) and isinstance(table.get("train"), dict):
        table["train"] = {key: v for key, v in table["train"].items() if key not in BUDGET_KEYS}
    for override, (keys, value) in zip(overrides, parsed, strict=True):
        if keys[0] == "phase":
            table.setdefault("phase", [{}])
        inner: Any = table
        for depth, key in enumerate(keys, start=1):
            slot: Any = key
            if isinstance(inner, list):
                if not key.isdecimal() or (slot := int(key)) >= len(inner):
                    raise LmprepError(
                        f"--set {override}: {key_text(*keys[: depth - 1])} is a list of "
                        f"{len(inner)}; choose an entry by number, from [0]"
                    )
            elif key not in inner:
                inner[key] = {}
            if depth == len(keys):
                inner[slot] = value
            elif not isinstance(inner[slot], dict | list):
                inner[slot] = {}
            inner = inner[slot]
