"""A recipe as plain tables: reading the file, laying `--set` over it, and writing TOML."""

import copy
import json
import os
import re
import tomllib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lmprep.curriculum.recipe.settings import BUDGET_KEYS
from lmprep.errors import LmprepError
from lmprep.storage.files import StrPath

Table = dict[str, Any]
RecipeLike = StrPath | Mapping[str, Any]  # a TOML file, or its tables
Overrides = Sequence[str] | Mapping[str, Any]  # as for `--set`, or {"train.steps": 100}

_WHOLE_VALUES = ("weights", "crop")  # tables that are one value, and so are never merged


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
        given = {key: item for key, item in value.items() if item is not None}  # TOML has no null
        pairs = ", ".join(f"{key_text(key)} = {value_text(item)}" for key, item in given.items())
        return f"{{ {pairs} }}" if pairs else "{}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(value_text, value))}]"
    if isinstance(value, float):
        return repr(float(value)).removesuffix(".0")
    return json.dumps(value, ensure_ascii=False, default=str).replace("\x7f", "\\u007f")


def _plain(value: Any) -> Any:
    """A copy of Python data in the types that TOML gives."""
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    return value.tolist() if hasattr(value, "tolist") else value  # numpy's numbers


def recipe_path(recipe: RecipeLike) -> Path:
    """Tables count as a file in the working directory, to which their paths are relative."""
    return Path("the recipe" if isinstance(recipe, Mapping) else recipe)


def read_table(recipe: RecipeLike) -> Table:
    if isinstance(recipe, Mapping):
        return _with_keys_unset(dict(_plain(recipe)), recipe_path(recipe))
    path = Path(recipe)
    if not path.is_file():
        problem = "is a folder, not a recipe" if path.is_dir() else "does not exist"
        raise LmprepError(f"{path} {problem}; write a recipe with `lmprep init SHARDS -o FILE`")
    try:
        table = tomllib.loads(path.read_bytes().decode("utf-8-sig"))
    except (tomllib.TOMLDecodeError, UnicodeDecodeError) as error:
        raise LmprepError(f"{path} is not valid TOML: {error}") from None
    return _with_keys_unset(table, path)


def _with_keys_unset(table: Table, path: Path) -> Table:
    """TOML has no null, so a file lists under `unset` what `--set KEY=` would unset."""
    keys = table.pop("unset", [])
    if not (isinstance(keys, list) and all(isinstance(k, str) and "=" not in k for k in keys)):
        raise RecipeError(path, ['unset: should be a list of keys, such as ["optimizer.head_lr"]'])
    apply_overrides(table, [f"{key}=" for key in keys])
    return table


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
    text = re.sub(
        r"^([+-]?)\.(?=\d+([eE][+-]?\d+)?$)", r"\g<1>0.", match[2].strip()
    )  # TOML has no .5
    try:
        return keys, tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return keys, text or None  # a bare word is a string, and nothing unsets the key


def override_list(overrides: Overrides) -> list[str]:
    """As the KEY=VALUE strings of `--set`."""
    if isinstance(overrides, str):
        raise LmprepError(f"overrides is a list of KEY=VALUE strings; pass [{overrides!r}]")
    if isinstance(overrides, Mapping):
        return [text for key, value in _plain(overrides).items() for text in _flat(key, value)]
    return list(overrides)


def _flat(key: str, value: Any) -> Iterator[str]:
    if isinstance(value, dict) and key.rpartition(".")[2] not in _WHOLE_VALUES:
        for inner, item in value.items():
            yield from _flat(f"{key}.{key_text(inner)}", item)
    else:
        yield f"{key}={'' if value is None else value_text(value)}"


@dataclass(frozen=True)
class WrittenKeys:
    """What the user wrote, as against what a default or an earlier run fills in."""

    in_file: Table
    overridden: list[list[str]]

    def overrides(self, *keys: str) -> bool:
        """Whether a `--set` gives this key, or a table around it."""
        return any(list(keys[: len(given)]) == given for given in self.overridden)

    def has(self, table: str, key: str) -> bool:
        inside = any(given[:2] == [table, key] for given in self.overridden)
        return inside or key in inner_table(self.in_file, table)

    def starts_weights(self, phase: int) -> bool:
        """Whether a phase has no weights but those that `--set` gave one by one."""
        keys, phases = ["phase", str(phase), "weights"], self.in_file.get("phase")
        in_file = phases[phase] if isinstance(phases, list) and phase < len(phases) else {}
        one_by_one = any(given[:3] == keys for given in self.overridden)
        return one_by_one and not (self.overrides(*keys) or inner_table(in_file, "weights"))


def apply_overrides(table: Table, overrides: Overrides) -> WrittenKeys:
    """Set each KEY=VALUE in `table`. A budget replaces the file's, whatever its unit."""
    overrides = override_list(overrides)
    parsed = [_parse_override(override) for override in overrides]
    inner_keys = [[*keys, key] for keys, value in parsed for key in inner_table(value)]
    written = WrittenKeys(copy.deepcopy(table), [keys for keys, _ in parsed] + inner_keys)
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
    return written
