import shutil

import pytest

from lmprep.curriculum.accounting.ledger import ledger_at
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning import prepare as planning
from lmprep.curriculum.recipe.tables import RecipeError
from lmprep.curriculum.stream import BatchStream
from lmprep.errors import LmprepError
from lmprep.models.gpt.settings import GptSettings
from tests.curriculum.helpers import TRAIN, planned, reloaded, texts, write_recipe
from tests.shards.helpers import make_shards


@pytest.fixture
def follow(tmp_path):
    """Resume or amend `parent` at a step, with a new recipe file."""

    def run(parent, shards, at_step=4, amend=False, overrides=(), **tables):
        path, stored = write_recipe(tmp_path, shards, **tables), reloaded(parent, tmp_path)
        return planning.prepare(path, overrides, parent=stored, at_step=at_step, amend=amend)

    return run


def rows(curriculum):
    return [batch.input_ids.tolist() for batch in BatchStream(curriculum)]


@pytest.mark.parametrize(
    ("key", "tables"),
    [
        ("train.batch_size", {"train": {"batch_size": 2}}),
        ("train.steps", {"train": {"steps": 12}}),
        ("phase[0].weights", {"phase": [{"weights": {"a": 1}}]}),
        ("phase", {"phase": [{"until": 0.5}, {}]}),
        ("data.sources.Z", {"data": {"sources": {"Z": {"max_epochs": 0.1}}}}),
        ("optimizer.lr", {"optimizer": {"lr": 0.001}}),
        ("schedule.name", {"schedule": {"name": "linear"}}),
    ],
)
def test_a_change_is_refused_by_name_without_amend(key, tables, follow, small_shards, tmp_path):
    parent = planned(tmp_path, small_shards, data={"on_exhausted": "rebalance"})
    tables = tables | {"data": {"on_exhausted": "rebalance"} | tables.get("data", {})}
    with pytest.raises(RecipeError, match="--amend") as caught:
        follow(parent, small_shards, **tables)
    assert [fault.split(":")[0] for fault in caught.value.faults] == [key]
    amended = follow(parent, small_shards, amend=True, **tables)
    assert rows(amended)[:4] == rows(parent)[:4]
    assert (amended.plan == parent.plan) == key.startswith(("optimizer", "schedule"))
    for amend in (False, True):  # the same command again is a plain resume
        assert follow(amended, small_shards, 7, amend, **tables).plan == amended.plan


@pytest.mark.parametrize(
    "override",
    ["seed=1", "data.seq_len=4", "data.packing=documents", "data.val_tail=0.1", "model.layers=1"],
)
def test_some_changes_are_refused_even_with_amend(override, follow, small_shards, tmp_path):
    with pytest.raises(RecipeError) as caught:
        follow(planned(tmp_path, small_shards), small_shards, amend=True, overrides=[override])
    assert [fault.split(":")[0] for fault in caught.value.faults] == [override.split("=")[0]]


def test_changes_that_leave_the_data_alone_need_no_flag(follow, small_shards, tmp_path):
    parent = planned(tmp_path, small_shards, phase=[{"weights": {"a": 3, "b": 1}}])
    moved = shutil.copytree(small_shards, tmp_path / "moved")
    train = {"tokens": 320, "micro_batch_size": 1}
    tables = {"log": {"every_steps": 3}, "checkpoint": {"keep": 9}, "data": {"max_epochs": 2}}
    child = follow(
        parent, moved, train=train, phase=[{"weights": {"a": 0.75, "b": 0.25}}], **tables
    )
    assert child.plan == parent.plan and child.recipe.log.every_steps == 3
    assert set(child.homes.values()) == {moved}


def test_a_resume_keeps_its_values_when_defaults_change(
    follow, small_shards, tmp_path, monkeypatch
):
    sets = ["seed=5", "data.max_epochs=3", "model.layers=1", "eval.windows=3"]
    parent = planning.prepare(write_recipe(tmp_path, small_shards), sets)
    monkeypatch.setattr(
        GptSettings, "training_defaults", lambda *a, **k: {"optimizer": {"lr": 9.0}}
    )
    assert follow(parent, small_shards).recipe == parent.recipe


def test_deleting_the_phases_is_a_change(follow, small_shards, tmp_path):
    parent = planned(tmp_path, small_shards, phase=[{"weights": {"a": 1}}])
    with pytest.raises(RecipeError, match=r"phase\[0\].weights"):
        follow(parent, small_shards)
    assert len(follow(parent, small_shards, amend=True).plan.segments[-1].quotas) == len(TRAIN)


def test_a_token_budget_and_its_phases_count_from_step_one(follow, small_shards, tmp_path):
    phases = [{"name": "first", "until": 0.5}, {"name": "second"}]
    parent = planned(tmp_path, small_shards, phase=phases, train={"tokens": 640})
    train = {"tokens": 640, "batch_size": 1}
    for at_step, expected in ((4, [4, 28, 68]), (12, [10, 12, 44])):
        child = follow(parent, small_shards, at_step, True, phase=phases, train=train)
        ledger = ledger_at(child, child.plan.steps)
        assert [phase["last_step"] for phase in ledger["phases"]] == expected
        assert ledger["tokens"] == 640
        change = "train.batch_size: changed from 4 to 1"
        assert ledger["amendments"] == [{"step": at_step, "changes": [change]}]
    with pytest.raises(RecipeError, match="12 steps have used it up"):
        follow(parent, small_shards, 12, True, phase=phases, train={"tokens": 320})


def test_caps_count_what_was_drawn_before(follow, small_shards, tmp_path):
    parent = planned(tmp_path, small_shards, phase=[{"weights": {"Z": 1}}], train={"steps": 4})
    step = parent.plan.pin("Z").windows // 4 + 1
    with pytest.raises(RecipeError, match=f"'Z' runs out at step {step} "):
        follow(parent, small_shards, amend=True, phase=[{"weights": {"Z": 1}}])


def test_a_new_folder_can_join_and_replace(follow, small_shards, later_shards, tmp_path):
    parent = planned(tmp_path, small_shards)
    with pytest.raises(RecipeError, match="added the source 'Added'"):
        follow(parent, [small_shards, later_shards])
    child = follow(parent, later_shards, amend=True)
    assert child.plan.sources == ["Z", "a", "b", "é", "Added"]
    assert ledger_at(child, 10)["phases"][-1]["windows"] == {"Added": 24}
    resumed = follow(child, later_shards, 8)
    assert resumed.plan == child.plan and rows(resumed)[:4] == rows(parent)[:4]
    phases = [{"until": 0.9, "weights": {"a": 1}}, {}]
    with pytest.raises(RecipeError, match="covers only the sources"):
        follow(parent, later_shards, amend=True, phase=phases, train={"epochs": 1})


def test_appended_tokens_and_sources_are_ignored_with_a_warning(follow, tmp_path):
    before = {"a": texts(40, 1)}
    parent = planned(tmp_path, make_shards(tmp_path / "before", before))
    after = make_shards(tmp_path / "after", {"a": before["a"] + ["more"], "new": texts(20, 2)})
    child = follow(parent, after)
    assert child.plan == parent.plan and rows(child) == rows(parent)
    assert (
        "5 tokens were appended to 'a'" in child.warnings[0] and "new source" in child.warnings[0]
    )
    assert "ignored: new" in child.warnings[1]
    amended = follow(child, after, amend=True)
    assert amended.plan.pins[0] == parent.plan.pins[0] and amended.plan.cursors_at(10)["new"] > 0


@pytest.mark.parametrize("amend", [False, True])
def test_a_changed_or_missing_source_is_refused_unless_unused(amend, follow, tmp_path):
    used, unused, phases = texts(40, 1), texts(9, 2), [{"weights": {"used": 1}}]
    shards = make_shards(tmp_path / "shards", {"used": used, "unused": unused})
    parent = planned(tmp_path, shards, phase=phases)
    other = make_shards(tmp_path / "other", {"used": used, "unused": unused[1:]})
    assert rows(follow(parent, other, amend=amend, phase=phases)) == rows(parent)
    for sources in ({"used": used[::-1]}, {"used": used[:-1]}, {"unused": unused}):
        shutil.rmtree(shards)
        with pytest.raises(RecipeError, match=r"data\.shards: .*'used'"):
            follow(parent, make_shards(shards, sources), amend=amend, phase=phases)


def test_streams_are_amended_only_between_runs(follow, small_shards, tmp_path):
    data = {"packing": "streams", "stream_windows": 5}
    parent = planned(tmp_path, small_shards, data=data)
    with pytest.raises(RecipeError, match="--stop-after 5"):
        follow(parent, small_shards, 4, True, data=data, train={"steps": 20})
    assert follow(parent, small_shards, 5, True, data=data, train={"steps": 20}).plan.steps == 20


def test_a_stored_plan_moves_with_its_shards(small_shards, tmp_path):
    shards = shutil.copytree(small_shards, tmp_path / "old" / "shards")
    curriculum = planned(tmp_path / "old", shards)
    expected, stored = rows(curriculum), curriculum.to_stored(tmp_path / "old" / "run")
    assert str(tmp_path) not in str(stored)
    run = (tmp_path / "old").rename(tmp_path / "new") / "run"
    assert rows(Curriculum.from_stored(stored, run)) == expected
    shutil.rmtree(tmp_path / "new" / "shards")
    assert ledger_at(Curriculum.from_stored(stored, run), 7) == ledger_at(curriculum, 7)
    stored["plan"]["order_version"] += 1
    with pytest.raises(LmprepError, match="upgrade lmprep"):
        Curriculum.from_stored(stored, run)
