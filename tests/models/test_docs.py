"""The two pages name only keys and flags that exist, and leave out no key of a family."""

import re
from pathlib import Path

import click
import pytest

from lmprep.curriculum.recipe.settings import Recipe
from lmprep.models.registry import settings_class
from lmprep.models.settings import ModelSettings
from lmprep.tools.cli import cli
from tests.models.helpers import TOY

DOCS = Path(__file__).parents[2] / "docs"
PAGES = "models.md", "from-scripts.md"


@pytest.mark.parametrize("page", PAGES)
def test_keys_exist(page):
    known = {"model.safetensors", "model.py"}  # files
    known |= {f"model.{key}" for family in TOY for key in settings_class(family).model_fields}
    for table, field in Recipe.model_fields.items():
        known |= {f"{table}.{key}" for key in getattr(field.annotation, "model_fields", ())}
    named = re.findall(rf"`((?:{'|'.join(Recipe.model_fields)})\.\w+)", (DOCS / page).read_text())
    assert named and set(named) - known == set()


@pytest.mark.parametrize("page", PAGES)
def test_commands_and_flags_exist(page):
    calls = re.findall(r"(?:^|`)lmprep (\w+)([^`#\n]*)", (DOCS / page).read_text(), re.MULTILINE)
    assert calls
    for name, arguments in calls:
        options = cli.get_command(click.Context(cli), name).params
        flags = {flag for option in options for flag in option.opts}
        assert set(re.findall(r"--[\w-]+", arguments)) <= flags, name


@pytest.mark.parametrize("family", TOY)
def test_every_key_and_preset_is_documented(family):
    section = (DOCS / "models.md").read_text().split(f"\n## {family}\n")[1].split("\n## ")[0]
    settings = settings_class(family)
    names = {*settings.model_fields, *settings.PRESETS} - set(ModelSettings.model_fields)
    assert {name for name in names if f"`{name}" not in section} == set()
