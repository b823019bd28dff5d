import json
import re
import tomllib

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from lmprep.curriculum.order.rows import held_out_rows
from lmprep.curriculum.planning.prepare import plan, prepare
from lmprep.curriculum.starter.first_recipe import init_recipe
from lmprep.curriculum.starter.presets.registry import PRESETS
from lmprep.errors import LmprepError
from tests.curriculum.helpers import texts
from tests.shards.helpers import made_up_shards, make_shards

sizes = st.integers(3, 300) | st.integers(300, 10**6) | st.integers(10**6, 10**13)


@settings(max_examples=50)
@given(
    tokens=st.lists(sizes, min_size=1, max_size=4),
    max_tokens=st.none() | sizes.map(lambda tokens: 1000 + tokens),
    preset=st.sampled_from([None, None, "symboliclight", "neon230", "low-memory", "trident"]),
)
def test_it_plans_at_any_size(tokens, max_tokens, preset, tmp_path_factory):
    folder = tmp_path_factory.mktemp("init")
    names = ["math-web", "translation", '<b>&_% "x".y', "中文"]
    shards = made_up_shards(folder / "shards", dict(zip(names, tokens, strict=False)), 10**12)
    result = init_recipe(shards, folder / "r.toml", preset=preset, max_tokens=max_tokens)
    ledger = plan(folder / "r.toml")
    assert ledger["steps"] == result["steps"] and ledger["tokens"] <= (max_tokens or 10**18)
    if not preset and sum(tokens) > 10**4:
        assert ledger["tokens"] > 0.8 * min(sum(tokens), max_tokens or 10**18) - 32
        assert all(source["epochs"] <= 1 for source in ledger["sources"].values())


@pytest.mark.parametrize("preset", [None, *PRESETS])
@pytest.mark.parametrize("length", [40, 10**6])
def test_one_document_is_enough(length, preset, tmp_path):
    shards = make_shards(tmp_path / "shards", {"input": ["x" * length]})
    init_recipe(shards, tmp_path / "recipe.toml", preset=preset)
    curriculum = prepare(tmp_path / "recipe.toml")
    assert curriculum.plan.steps >= (1 if preset else 20)
    assert preset or len(held_out_rows(curriculum, "input", 64)[0])


def test_more_data_gets_a_larger_model_and_batch(tmp_path):
    results = [
        init_recipe(made_up_shards(tmp_path / f"s{n}", {"a": 10**n}), tmp_path / f"{n}.toml")
        for n in (6, 9, 11)
    ]
    for size in (lambda r: r["parameters"], lambda r: r["batch_size"] * r["seq_len"]):
        assert size(results[0]) < size(results[1]) < size(results[2])


def test_the_commented_keys_work_when_switched_on(small_shards, tmp_path):
    path = tmp_path / "deep" / "recipe.toml"
    init_recipe(small_shards, path)
    path.write_text(re.sub(r"(?m)^# (\w+ = |\[)", r"\1", path.read_text()))
    table = tomllib.loads(path.read_text())
    assert len(table["phase"]) == 2 and table["optimizer"] and table["data"]["shards"][:2] == ".."
    assert len(plan(path, overrides=["train.steps=20"])["phases"]) == 2


def test_it_replaces_a_different_file_only_when_asked(command, small_shards, tmp_path):
    path = tmp_path / "recipe.toml"
    for _ in range(2):
        result = json.loads(command("init", small_shards, "-o", path, "--json").stdout)
    assert result["steps"] == plan(path)["steps"]
    path.write_text("mine")
    assert "--force" in command("init", small_shards, "-o", path, fails=True).stderr
    assert path.read_text() == "mine"
    command("init", small_shards, "-o", path, "--force", "--max-tokens", "1k")
    assert plan(path)["tokens"] <= 1000


def test_refusals(small_shards, tmp_path):
    path = tmp_path / "recipe.toml"
    with pytest.raises(LmprepError, match="did you mean 'neon230'"):
        init_recipe(small_shards, path, preset="neon")
    with pytest.raises(LmprepError, match="does not exist"):
        init_recipe(tmp_path / "nowhere", path)
    with pytest.raises(LmprepError, match="no document has 8 tokens"):
        init_recipe(make_shards(tmp_path / "s", {"a": texts(5, 0, 3)}), path, preset="chess-mamba")
    assert not path.exists()


def test_the_help_names_every_preset(command):
    shown = re.sub(r"-\n +", "-", command("init", "--help").stdout)
    assert all(name in shown for name in PRESETS)
