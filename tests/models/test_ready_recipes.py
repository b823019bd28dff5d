"""`lmprep init --preset`, through to a dry run."""

import json
import tomllib

import pytest

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.tables import value_text
from lmprep.curriculum.starter.presets.base import Sizing
from lmprep.curriculum.starter.presets.registry import PRESETS
from tests.models.helpers import texts
from tests.shards.helpers import made_up_shards, make_shards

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


def resolved(folder, preset, tokens=10**11):
    shards = made_up_shards(folder / "made-up", {"math-web": tokens, "code-text": tokens})
    lmprep.init_recipe(shards, folder / "r.toml", preset=preset)
    return prepare(folder / "r.toml").recipe


def test_symboliclight_warns_stops_and_rolls_back_as_its_script_does(tmp_path):
    recipe = resolved(tmp_path, "symboliclight")
    assert (recipe.data.warn_epochs, recipe.data.on_exhausted) == (0.8, "error")
    assert (recipe.guard.spike_loss, recipe.train.steps) == (15, 225_360)
    assert recipe.optimizer.lr * recipe.schedule.min_lr_ratio == pytest.approx(1e-5)
    assert resolved(tmp_path / "less", "symboliclight", 10**6).data.on_exhausted == "error"


def test_trident_has_32_independent_rows_of_2048(tmp_path):
    recipe = resolved(tmp_path, "trident")
    assert (recipe.data.packing, recipe.model.tbptt_windows) == ("windows", 1)
    assert (recipe.train.batch_size, recipe.data.seq_len, recipe.eval.windows) == (32, 2048, 64)


def test_chess_clips_at_a_fixed_norm_pads_its_ids_and_keeps_milestones(shards, command, tmp_path):
    recipe = prepare(start(command, shards, tmp_path, "chess-mamba")).recipe
    assert (recipe.guard.clip_norm, recipe.guard.clip_percentile) == (1, None)
    assert (recipe.model.vocab_size, recipe.checkpoint.milestone_steps) == (264, 12_500)


def test_another_optimizer_gets_the_librarys_values(shards, command, tmp_path):
    path = start(command, shards, tmp_path, "low-memory")
    adam, sgd = (
        prepare(path, [f"optimizer.name={name}"]).recipe.optimizer
        for name in ("adamw", "layerwise_sgd")
    )
    assert (adam.betas, sgd.momentum, sgd.normalise) == ((0.9, 0.999), 0.9, "model")


@pytest.mark.parametrize("preset", PRESETS)
def test_a_comment_gives_each_value_that_departs_and_a_key_restores_it(
    preset, shards, command, tmp_path
):
    path = start(command, shards, tmp_path, preset)
    recipe, text = prepare(path).recipe, path.read_text().replace("\n# ", " ")
    for where, (value, reason) in PRESETS[preset].script.items():
        table, key = where.split(".")
        departs = getattr(getattr(recipe, table), key) != value
        setting = f"no {key}" if value is None else f"{key} = {value_text(value)}"
        assert (f"The script has {setting}. " in text) == departs
        if departs and table not in ("data", "schedule") and "fits the data" not in reason:
            assert getattr(getattr(prepare(path, {where: value}).recipe, table), key) == value


def test_comments_give_the_departures_that_no_key_restores(shards, command, tmp_path):
    text = start(command, shards, tmp_path, "symboliclight").read_text().replace("\n# ", " ")
    for table, words in [
        ("optimizer", "attention gates"),
        ("schedule", "a rate of 0"),
        ("guard", "128 positions"),
    ]:
        assert words in text.partition(f"\n[{table}]")[2].partition("\n[")[0]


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
