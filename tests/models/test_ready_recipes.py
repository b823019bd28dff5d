"""`lmprep init --preset`, through to a dry run."""

import json
import tomllib

import pytest

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.starter.presets.base import Sizing
from lmprep.curriculum.starter.presets.registry import PRESETS
from tests.models.helpers import texts
from tests.shards.helpers import make_shards

TINY = "--set", "model.preset=tiny", "--set", "eval.windows=2"
PUBLISHED = {
    "reference_web": (24, 23, 20),
    "Math-Web": (12, 18, 24),
    "codetext": (8, 15, 20),
    "general-web": (20, 15, 12),
    "academic-educational": (16, 13, 10),
    "open-educational": (14, 9, 8),
    "synthetic-narrative": (4, 5, 4),
    "translation": (2, 2, 2),
}


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    sources = {"large": texts(300, 1), "small": texts(12, 2)}
    return make_shards(tmp_path_factory.mktemp("ready") / "shards", sources)


def start(command, shards, folder, preset):
    command("init", shards, "-o", folder / f"{preset}.toml", "--preset", preset)
    return folder / f"{preset}.toml"


@pytest.mark.parametrize("preset", PRESETS)
def test_each_recipe_plans_and_passes_a_dry_run(preset, shards, command, tmp_path):
    recipe = start(command, shards, tmp_path, preset)
    assert json.loads(command("plan", recipe, "--json").stdout)["steps"] >= 4
    assert json.loads(command("train", recipe, "--dry-run", "--json", *TINY).stdout)["steps"] == 4


@pytest.mark.parametrize("preset", PRESETS)
@pytest.mark.parametrize(
    "documents", [{"only": 9}, {"math-web": 2000, "translation": 1, "code-text": 70, "x": 400}]
)
def test_each_recipe_plans_on_scarce_and_lopsided_data(preset, documents, command, tmp_path):
    sources = {name: texts(count, count) for name, count in documents.items()}
    command("plan", start(command, make_shards(tmp_path / "shards", sources), tmp_path, preset))


def test_symboliclight_draws_the_published_weights(command, tmp_path):
    sources = {name: texts(1500, number) for number, name in enumerate(PUBLISHED)}
    recipe = start(command, make_shards(tmp_path / "shards", sources), tmp_path, "symboliclight")
    phases = tomllib.loads(recipe.read_text())["phase"]
    assert [phase.get("until") for phase in phases] == [0.2, 0.65, None]
    for number, phase in enumerate(json.loads(command("plan", recipe, "--json").stdout)["phases"]):
        percent = {name: weights[number] for name, weights in PUBLISHED.items()}
        assert phases[number]["weights"] == percent
        rows = sum(phase["windows"].values())
        expected = {name: rows * share / 100 for name, share in percent.items()}
        assert phase["windows"] == pytest.approx(expected, abs=3)


def test_a_source_outside_the_published_table_keeps_its_natural_share():
    def weights(windows):
        tables = PRESETS["symboliclight"].tables(Sizing(windows, 512, 26, 100))
        return tables["phase"][0]["weights"]

    assert weights({"translation": 10, "mine": 9000}) == "natural"
    mixed = weights({"math-web": 1000, "code-text": 4000, "mine": 5000})
    assert mixed == {"math-web": 12, "code-text": 8, "mine": 20}


def test_a_tiny_source_does_not_cost_trident_its_streams():
    def length(**windows):
        return PRESETS["trident"].tables(Sizing(windows, 8192, 8, 1000))["data"]["stream_windows"]

    assert [length(large=9000, small=small) for small in (900, 20, 1)] == [64, 16, 8]


@pytest.mark.parametrize(
    ("steps", "expected"),
    [(685_715, [(480, 600_000), (480, 685_715)]), (100, [(24, 1750), (24, 2000)])],
)
def test_chess_batches_shrink_only_when_games_are_few(steps, expected):
    sizing = Sizing({"games": steps * 480}, 1024, 480, steps)
    tables = [
        PRESETS[name].tables(sizing)["train"] for name in ("chess-mamba", "chess-mamba-anneal")
    ]
    assert [(train["batch_size"], train["steps"]) for train in tables] == expected


def test_the_anneal_follows_the_chess_run_down_to_a_tenth(command, tmp_path):
    shards = make_shards(tmp_path / "shards", {"games": texts(80, 1, words=5)})
    stable, anneal = (start(command, shards, tmp_path, f"chess-mamba{x}") for x in ("", "-anneal"))
    keys = *TINY, "--set", "log.every_steps=1", "--set", "model.width=16"
    command("train", stable, "-o", tmp_path / "stable", *keys)
    command("train", anneal, "-o", tmp_path / "anneal", "--from", tmp_path / "stable", *keys)
    command("audit", tmp_path / "anneal")
    parent, child = StoredRun(tmp_path / "stable"), StoredRun(tmp_path / "anneal")
    assert parent.metrics()[-1]["lr"] == 6e-4
    length = child.step - parent.step
    assert length == pytest.approx(parent.step / 7, abs=1.2)
    rates = [line["lr"] for line in child.metrics() if line["step"] > parent.step]
    assert rates == pytest.approx([6e-4 - 5.4e-4 * n / length for n in range(length)])
