"""Writes a recipe as TOML, with each key's description and the likely next keys as comments."""

import textwrap
from collections.abc import Iterator

from pydantic import BaseModel

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.tables import Table, key_text, value_text
from lmprep.curriculum.starter.presets.base import Preset, Script
from lmprep.units import format_count

# Keys that are offered as comments when the recipe leaves them out.
_OFFERED = {
    "data": ("max_epochs", "on_exhausted", "max_oversample"),
    "model": ("width", "layers"),
    "train": ("micro_batch_size", "precision", "compile"),
    "optimizer": ("name", "lr", "weight_decay"),
    "schedule": ("name", "warmup_steps"),
    "guard": ("clip_norm", "spike_factor"),
    "checkpoint": ("every_steps", "keep"),
    "eval": ("every_steps", "windows"),
    "log": ("every_steps", "trackers"),
}
# What to show for those that are unset by default.
_EXAMPLES = {"max_epochs": 1, "max_oversample": 5, "micro_batch_size": 4, "spike_factor": 2}
_MOST_SOURCES = 20


def recipe_text(table: Table, curriculum: Curriculum, preset: Preset) -> str:
    """`table` as a file. `curriculum` is what it resolves to."""
    recipe = curriculum.recipe
    lines = [*_comment(preset.summary), "#", *_overview(curriculum), ""]
    lines += _entry(recipe, "seed", table["seed"])
    for name in _OFFERED:
        lines += ["", f"[{name}]", *_entries(getattr(recipe, name), name, table.get(name, {}))]
        lines += _departures(getattr(recipe, name), name, preset.script)
        lines += _comment(preset.remarks.get(name, ""))
        if name == "data":
            lines += _phases(table.get("phase", []), curriculum)
    return "\n".join(lines) + "\n"


def _comment(text: str) -> list[str]:
    return textwrap.wrap(text, 100, initial_indent="# ", subsequent_indent="# ")


def _overview(curriculum: Curriculum) -> Iterator[str]:
    pins = curriculum.plan.pins
    yield "# Training tokens by source:"
    yield from (f"#   {key_text(p.name)}: {format_count(p.tokens)}" for p in pins[:_MOST_SOURCES])
    if len(pins) > _MOST_SOURCES:
        yield f"#   and {len(pins) - _MOST_SOURCES} more"
    yield "#"
    yield "# `lmprep plan` checks this file and shows what it draws. `lmprep schema` has every key."


def _entry(settings: BaseModel, key: str, value: object, *, active: bool = True) -> list[str]:
    line = f"{'' if active else '# '}{key} = {value_text(value)}"
    description = type(settings).model_fields[key].description or ""
    beside = f"{line:<27} # {description}"
    return [beside] if len(beside) <= 100 else [*_comment(description), line]


def _entries(settings: BaseModel, name: str, given: Table) -> Iterator[str]:
    for key, value in given.items():
        yield from _entry(settings, key, value)
    for key in _OFFERED[name]:
        if key not in given and key in type(settings).model_fields:
            shown = _EXAMPLES[key] if (value := getattr(settings, key)) is None else value
            yield from _entry(settings, key, shown, active=False)


def _departures(settings: BaseModel, name: str, script: Script) -> Iterator[str]:
    for where, (value, reason) in script.items():
        table, _, key = where.partition(".")
        if table == name and getattr(settings, key) != value:
            setting = f"no {key}" if value is None else f"{key} = {value_text(value)}"
            yield from _comment(f"The script has {setting}. {reason}")


def _phases(phases: list[Table], curriculum: Curriculum) -> Iterator[str]:
    for phase in phases:
        yield from ("", "[[phase]]")
        yield from (f"{key} = {value_text(value)}" for key, value in phase.items())
    if phases:
        return
    pins = [pin for pin in curriculum.plan.pins if pin.windows][:_MOST_SOURCES]
    total = sum(pin.windows for pin in pins)
    weights = {pin.name: float(f"{100 * pin.windows / total:.2g}") for pin in pins}
    yield ""
    yield "# Sources are drawn by size. For a mixture of your own, add phases like these, and lower"
    yield "# the budget or raise a cap to make room for it."
    yield "#"
    yield "# [[phase]]"
    yield "# until = 0.8               # Where it ends, as a fraction of the run."
    yield '# weights = "natural"'
    yield "#"
    yield "# [[phase]]"
    yield f"# weights = {value_text(weights)}"
    yield "#"
    yield f"# [{key_text('data', 'sources', min(pins, key=lambda pin: pin.windows).name)}]"
    yield "# max_epochs = 4"
