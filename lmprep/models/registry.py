"""Turns a recipe's `[model]` table into the settings of its family."""

import importlib
import re
from pathlib import Path
from typing import Any

from pydantic import ValidationError

from lmprep.errors import LmprepError, suggest
from lmprep.models.custom.settings import CustomSettings, make_importable
from lmprep.models.settings import ModelSettings

# Family -> the class in the `settings.py` of its folder.
FAMILIES = {
    "gpt": "GptSettings",
    "symboliclight": "SymbolicLightSettings",
    "mamba": "MambaSettings",
    "neon": "NeonSettings",
    "trident": "TridentSettings",
    "hf": "HfSettings",
}

_USER_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+")


def settings_class(family: str) -> type[ModelSettings]:
    """The settings class of a built-in family."""
    module = importlib.import_module(f"lmprep.models.{family}.settings")
    found: type[ModelSettings] = getattr(module, FAMILIES[family])
    return found


def resolve_model(table: dict[str, Any], folder: Path = Path()) -> ModelSettings:
    """The preset, then the table's own keys over it. Resolving the result again changes nothing.

    `folder` is the recipe's. The error has one line for each fault, starting with its recipe key.
    """
    family = table.get("family", "gpt")
    if isinstance(family, str) and _USER_FUNCTION.fullmatch(family):
        make_importable(folder)
        return _validated(CustomSettings, table)
    if not isinstance(family, str) or family not in FAMILIES:
        raise LmprepError(
            f"model.family: unknown family {family!r}; {suggest(str(family), FAMILIES)} "
            '(name your own model as "package.module:build")'
        )
    settings = settings_class(family)
    preset = table.get("preset", settings.model_fields["preset"].default)
    if not isinstance(preset, str) or preset not in settings.PRESETS:
        raise LmprepError(
            f"model.preset: {family} has no preset {preset!r}; "
            f"choose from {', '.join(settings.PRESETS)}"
        )
    given = {"family": family, "preset": preset} | table
    return _validated(settings, settings.PRESETS[preset] | settings.implied(given, folder) | given)


def _validated(settings: type[ModelSettings], table: dict[str, Any]) -> ModelSettings:
    try:
        return settings.model_validate(table)
    except ValidationError as error:
        faults = []
        for fault in error.errors():
            key = ".".join(map(str, ("model", *fault["loc"])))
            if fault["type"] == "extra_forbidden":
                nearest = suggest(str(fault["loc"][-1]), settings.model_fields)
                faults.append(f"{key}: unknown key for {table['family']}; {nearest}")
            else:
                given = f" (got {fault['input']!r})" if fault["loc"] else ""
                faults.append(f"{key}: {fault['msg'].removeprefix('Value error, ')}{given}")
        raise LmprepError("\n".join(faults)) from None
