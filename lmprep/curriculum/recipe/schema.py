"""The JSON Schema of a recipe file, for editors and for checking the manual."""

from typing import Any

from lmprep.curriculum.recipe.settings import BUDGET_KEYS, Recipe
from lmprep.models.registry import FAMILIES, settings_class


def recipe_schema() -> dict[str, Any]:
    """Describes what a user writes, which needs far fewer keys than a resolved `Recipe`."""
    schema = Recipe.model_json_schema()
    tables = schema["$defs"]
    tables["TrainSettings"]["oneOf"] = [{"required": [key]} for key in BUDGET_KEYS]
    for name in ("OptimizerSettings", "ScheduleSettings"):
        for key in tables[name]["properties"].values():
            key.pop("default", None)  # these follow from the model and the budget
    own_model = {
        "title": "Your own model",
        "properties": {"family": {"type": "string", "pattern": ":"}},
        "required": ["family"],
    }
    tables["ModelSettings"] = {
        "type": "object",
        "description": "A family and a preset; other keys override the preset's sizes.",
        "anyOf": [*map(_family_schema, FAMILIES), own_model],
    }
    schema["properties"]["unset"] = {
        "type": "array",
        "items": {"type": "string"},
        "default": [],
        "description": "Optional keys that get no value, not even the family's default.",
    }
    dialect = {"$schema": "https://json-schema.org/draft/2020-12/schema"}
    return dialect | schema | {"title": "lmprep recipe", "required": ["data", "train"]}


def _family_schema(family: str) -> dict[str, Any]:
    settings = settings_class(family)
    schema = settings.model_json_schema()
    schema["properties"]["preset"]["enum"] = list(settings.PRESETS)
    schema["required"] = [] if family == "gpt" else ["family"]  # the preset gives the rest
    return schema
