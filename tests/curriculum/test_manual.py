"""The schema, and the manual's pages on recipes and the data order, against the code."""

import json
import re
import tomllib
from pathlib import Path

import pytest
from jsonschema import Draft202012Validator

from lmprep.curriculum.planning.prepare import plan
from lmprep.curriculum.recipe.tables import value_text
from lmprep.curriculum.starter.first_recipe import init_recipe
from lmprep.curriculum.starter.presets.registry import PRESETS
from tests.shards.helpers import made_up_shards

DOCS = Path(__file__).parents[2] / "docs"


def example(page, language):
    return re.search(rf"```{language}\n(.*?)```", (DOCS / page).read_text(), re.DOTALL)[1]


@pytest.fixture(scope="module")
def schema(command):
    return json.loads(command("schema").stdout)


def test_the_reference_has_the_keys_defaults_and_choices_of_the_schema(schema):
    def keys(table, prefix=""):
        for name, key in table.get("properties", {}).items():
            inner = key.get("items") or key.get("additionalProperties") or key
            if "$ref" in inner:
                below = f"{prefix}{name}.{'NAME.' if 'additionalProperties' in key else ''}"
                yield from keys(schema["$defs"][inner["$ref"].split("/")[-1]], below)
            else:
                yield prefix + name, key

    found = re.findall(
        r"(?m)^\| `([\w.]+)` \| (.*?) \| (.*) \|$", (DOCS / "recipes.md").read_text()
    )
    rows, expected = {name: row for name, *row in found}, dict(keys(schema))
    assert set(rows) == {*expected, "model.family", "model.preset"}
    for name, key in expected.items():
        default, meaning = rows[name]
        assert all(f"`{choice}`" in meaning for choice in key.get("enum", ())), name
        if "default" in key and default != "by model":
            assert default.strip("`") == value_text(key["default"]), name


def test_the_schema_takes_what_init_writes_and_refuses_mistakes(schema, small_shards, tmp_path):
    Draft202012Validator.check_schema(schema)
    validator = Draft202012Validator(schema)
    for preset in (None, *PRESETS):
        init_recipe(small_shards, tmp_path / "r.toml", preset=preset, force=True)
        validator.validate(tomllib.loads((tmp_path / "r.toml").read_text()))
    recipe = tomllib.loads(example("recipes.md", "toml"))
    validator.validate(recipe)
    validator.validate(recipe | {"model": {"family": "mine:build", "depth": 3}})
    for table in ({"model": {"widht": 3}}, {"train": {"batch_size": 1}}, {"data": {}}, {"x": 1}):
        assert not validator.is_valid(recipe | table)


def test_the_example_recipe_plans(tmp_path):
    made_up_shards(
        tmp_path / "shards", {"manuals": 13 * 10**6, "code": 77 * 10**6, "maths": 8 * 10**6}
    )
    (tmp_path / "recipe.toml").write_text(example("recipes.md", "toml"))
    sources = plan(tmp_path / "recipe.toml")["sources"]
    assert [name for name, source in sources.items() if source["epochs"] > 1] == ["maths"]
