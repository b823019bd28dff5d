import json
import re
import subprocess
import sys
from fractions import Fraction

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lmprep.curriculum.order.rows import held_out_rows
from lmprep.curriculum.planning.prepare import plan, prepare
from lmprep.curriculum.planning.quotas import fill
from lmprep.curriculum.recipe.tables import RecipeError
from lmprep.curriculum.stream import open_stream
from lmprep.errors import LmprepError
from lmprep.models.settings import ModelSize
from lmprep.shards.interchange.importing import import_tokens
from tests.curriculum.helpers import TRAIN, VAL, planned, write_recipe
from tests.shards.helpers import byte_ids, made_up_shards, make_shards


@pytest.fixture
def sized(tmp_path):
    """Plan over sources with these numbers of 8-token windows, in steps of one row."""

    def run(windows, overrides=(), **tables):
        shards = made_up_shards(tmp_path / "sized", {n: 8 * w + 1 for n, w in windows.items()})
        tables["train"] = {"batch_size": 1} | tables.get("train", {})
        return plan(write_recipe(tmp_path, shards, **tables), overrides=overrides)

    return run


def drawn(ledger):
    return [phase["windows"] for phase in ledger["phases"]]


def faults_of(call, *args, **keys):
    with pytest.raises(RecipeError) as caught:
        call(*args, **keys)
    return caught.value.faults


def test_the_smallest_recipe_draws_by_size(sized):
    ledger = sized({"b": 300, "a": 100}, train={"tokens": 8 * 40 + 7})
    assert (ledger["steps"], ledger["tokens"], drawn(ledger)) == (40, 320, [{"a": 10, "b": 30}])
    assert list(ledger) == ["steps", "tokens", *ModelSize.__annotations__, "sources", "phases"]


def test_numbers_are_exact_decimals(sized):
    phases = [{"until": 0.29}, {}]  # as floats, 0.29 * 100 is below 29
    assert sized({"a": 100}, phase=phases, train={"steps": 100})["phases"][0]["last_step"] == 29
    assert sized({"a": 100}, data={"max_epochs": 0.29}, train={"steps": 29})["steps"] == 29
    assert faults_of(sized, {"a": 100}, data={"max_epochs": 0.29}, train={"steps": 30})


def test_ties_go_by_the_bytes_of_the_names(sized):
    ledger = sized({"é": 9, "a": 9, "Z": 9, "b": 9}, train={"steps": 6})
    assert list(drawn(ledger)[0].items()) == [("Z", 2), ("a", 2), ("b", 1), ("é", 1)]


@pytest.mark.parametrize("budget", [{"steps": 1000}, {"tokens": 8000}])
def test_a_cap_refusal_names_the_step_and_fixes_that_work(budget, sized):
    phases = [{"until": 0.2, "weights": {"web": 1}}, {"weights": {"web": 3, "maths": 1}}]
    recipe = {"windows": {"web": 5000, "maths": 50}, "phase": phases, "train": budget}
    [fault] = faults_of(sized, **recipe)
    step = int(re.search(r"'maths' runs out at step (\d+)", fault)[1])
    assert abs(step - (200 + 4 * 51)) < 4
    fixes = re.findall(r"(\S+) = ([^\s,]+)", fault)
    assert [key for key, _ in fixes] == [
        "data.sources.maths.max_epochs",
        "phase[1].weights.maths",
        f"train.{next(iter(budget))}",
        "data.on_exhausted",
    ]
    for key, value in fixes:
        assert sized(**recipe, overrides=[f"{key}={value}"])["sources"]["maths"]["coverage"] > 0.95


def test_the_step_in_a_refusal_is_the_first_with_a_repeat(small_shards, tmp_path):
    path = write_recipe(tmp_path, small_shards, phase=[{"weights": {"a": 1, "Z": 4}}])
    [fault] = faults_of(prepare, path)
    seen = set()
    for batch in open_stream(path, overrides=["data.max_epochs=9"]):
        rows = [tuple(row) for row in batch.input_ids.tolist()]
        if len(seen | set(rows)) < len(seen) + len(rows):
            break
        seen.update(rows)
    assert f"'Z' runs out at step {batch.step} " in fault


def test_rebalance_shares_out_again_until_every_cap_holds(sized, capsys):
    phases = [{"weights": {"a": 1, "b": 1, "c": 1, "d": 3}}]
    windows = {"a": 10, "b": 110, "c": 900, "d": 900}
    recipe = {"data": {"on_exhausted": "rebalance"}, "phase": phases}
    ledger = sized(windows, **recipe, train={"steps": 600})
    assert drawn(ledger) == [{"a": 10, "b": 110, "c": 120, "d": 360}]
    assert "'a' reaches its cap" in capsys.readouterr().err
    assert "add a source" in faults_of(sized, windows, **recipe, train={"steps": 1921})[0]


def test_max_oversample_is_not_broken_by_renormalising(sized):
    windows, phases = (
        {"big": 9900, "small": 100, "unused": 50_000},
        [{"weights": {"big": 1, "small": 1}}],
    )
    ledger = sized(windows, data={"max_oversample": 5}, phase=phases, train={"steps": 1000})
    assert drawn(ledger) == [{"big": 950, "small": 50}]
    assert ledger["sources"]["unused"]["sampled_windows"] == 0


@given(st.lists(st.tuples(st.integers(1, 9), st.integers(0, 60)), min_size=1, max_size=6))
def test_fill_is_the_lesser_of_limit_and_one_multiple_of_the_weight(pairs):
    weights, limits = ({str(n): Fraction(p[i]) for n, p in enumerate(pairs)} for i in (0, 1))
    shares = fill(100, weights, limits)
    if sum(limits.values()) < 100:
        assert shares is None
        return
    theta = max(shares[name] / weights[name] for name in weights)
    assert shares == {name: min(limits[name], theta * weights[name]) for name in weights}
    assert sum(shares.values()) == 100


@given(sizes=st.lists(st.integers(2, 40), min_size=5, max_size=8))
def test_rounding_alone_never_breaks_a_cap(sizes, tmp_path_factory):
    folder = tmp_path_factory.mktemp("rounding")
    shards = made_up_shards(folder / "s", {f"s{n}": 8 * size + 1 for n, size in enumerate(sizes)})
    phases = [{"until": until} for until in (0.15, 0.3, 0.5, 0.8, None)]
    train = {"steps": sum(sizes), "batch_size": 1}
    ledger = plan(write_recipe(folder, shards, phase=phases, train=train))
    assert [source["sampled_windows"] for source in ledger["sources"].values()] == sizes


def test_warnings(sized, capsys):
    phases = [
        {"weights": {"near": 1000, "rare": 1}},
    ]
    sized({"near": 100, "rare": 100}, phase=phases, train={"steps": 90})
    warnings = capsys.readouterr().err
    assert "'rare' gets no samples" in warnings and "'near' at step 80 " in warnings
    sized({"near": 100, "empty": 0}, data={"warn_epochs": 0}, train={"steps": 90})
    [warning] = capsys.readouterr().err.splitlines()
    assert "'empty' is left out" in warning


@pytest.mark.parametrize(
    ("tables", "start"),
    [
        ({"phase": [{"weights": {"none": 1}}]}, "phase[0].weights.none: 'none' has 1 training"),
        ({"phase": [{"weights": {"a": 0}}]}, "phase[0].weights: at least one"),
        ({"phase": [{"weights": {"a": -1}}]}, "phase[0].weights: should be"),
        ({"phase": [{"until": 0.01}, {}]}, "phase[0].until: the phase 'phase-1' is empty"),
        ({"phase": [{"until": 0.5}, {"until": 0.4}, {}]}, "phase[1].until: should be above 0.5"),
        ({"phase": [{}, {}]}, "phase[0].until: every phase but the last"),
        ({"phase": [{"until": 0.5}]}, "phase[0].until: the last phase"),
        ({"phase": {"until": 0.5}}, "phase: write each phase"),
        ({"train": {"tokens": 7}}, "train.tokens: one step takes 8 tokens"),
        ({"train": {"tokens": 80, "steps": 3}}, "train.tokens and train.steps: keep only one"),
        ({"train": {"steps": None}}, "train: set one budget"),
        ({"train": {"batch_size": None}}, "train.batch_size: this key is required"),
        ({"train": {"steps": 10**18}}, "train.steps: a run holds at most"),
        ({"train": {"epochs": 2}, "data": {"max_epochs": 1}}, "data.max_epochs: 1 stops 'a'"),
        ({"train": {"epochs": 1}, "phase": [{"weights": {"a": 1}}]}, "phase[0].weights: should be"),
        ({"data": {"seq_len": 9999}}, "data.seq_len: no source has a window"),
        ({"data": {"seq_len": "8"}}, "data.seq_len: should be a valid integer"),
        ({"data": {"crop": "end"}}, "data.crop: it has no effect"),
        ({"data": {"packing": "streams"}}, "train.steps: streams need 64 steps"),
        ({"data": {"sources": {"a": {"max_epoch": 2}}}}, "data.sources.a.max_epoch: unknown key"),
        ({"data": {"sources": {"b": {"max_epochs": 2}}}}, "data.sources.b: unknown source"),
        ({"data": {"seed": 1}}, "data.seed: unknown key; did you mean seed"),
        ({"data": {"shards": "nowhere"}}, "data.shards: "),
        ({"data": {"shards": []}}, "data.shards: should be"),
        ({"seed": -1}, "seed: "),
        ({"log": 3}, "log: should be a table"),
    ],
)
def test_each_fault_starts_with_its_key(tables, start, sized):
    [fault] = faults_of(sized, {"a": 100, "none": 0}, **tables)
    assert fault.startswith(start)


def test_all_faults_come_at_once(sized):
    tables = {"model": {"widht": 3}, "optimizer": {"lr": -1}, "shedule": {}}
    train = {"steps": 500, "precision": "fp8"}
    faults = faults_of(sized, {"code": 100}, data={"max_epoch": 9}, train=train, **tables)
    keys = "shedule data.max_epoch train.precision model.widht data.max_epochs optimizer.lr"
    assert [fault.split(":")[0] for fault in faults] == keys.split()
    assert "'schedule'" in faults[0] and "'max_epochs'" in faults[1]
    faults = faults_of(sized, {"code": 100}, data={"seq_len": 0}, phase=[{"weights": {"cod": 1}}])
    assert faults[1:] == ["phase[0].weights.cod: unknown source; did you mean 'code'?"]


def test_overrides(small_shards, tmp_path):
    path = write_recipe(tmp_path, small_shards, data={"max_oversample": 2})
    sets = [
        "train.tokens=0.1k",
        'phase.0.weights={"é"=1}',
        'phase.0.weights."é"=2',
        "phase[0].name=one",
        "data.max_oversample=",
    ]
    recipe = prepare(path, [*sets, "optimizer.betas = [0.5, 0.6]"]).recipe
    assert (recipe.train.tokens, recipe.train.steps, recipe.data.max_oversample) == (
        100,
        None,
        None,
    )
    assert (recipe.phase[0].name, recipe.phase[0].weights) == ("one", {"é": 2})
    assert recipe.optimizer.betas == (0.5, 0.6)
    for bad in ("train.steps", "=3", "phase[1].until=0.5", "phase.until=0.5"):
        with pytest.raises(LmprepError, match="--set"):
            prepare(path, [bad])


def test_unreadable_recipes(command, tmp_path):
    (tmp_path / "bad.toml").write_text("[data]\nseq_len = = 3\n")
    assert "line 2" in command("plan", tmp_path / "bad.toml", fails=True).stderr
    assert "does not exist" in command("plan", tmp_path / "none.toml", fails=True).stderr
    assert "is a folder" in command("plan", tmp_path, fails=True).stderr


def test_several_folders_are_one_set_of_sources(small_shards, later_shards, tmp_path):
    assert planned(tmp_path, [small_shards, later_shards]).plan.sources[:2] == ["Added", "Z"]
    twin = make_shards(tmp_path / "twin", {"a": ["the same name"]})
    assert "both have 'a'" in faults_of(planned, tmp_path, [small_shards, twin])[0]


def test_folders_and_amendments_need_one_tokenizer(small_shards, tmp_path):
    np.arange(99, dtype=np.uint16).tofile(tmp_path / "ids.bin")
    import_tokens(tmp_path / "ids.bin", tmp_path / "other", dtype="uint16", vocab_size=100)
    [fault] = faults_of(planned, tmp_path, [small_shards, tmp_path / "other"])
    assert "different tokenizers" in fault
    parent = planned(tmp_path, small_shards)
    path = write_recipe(tmp_path, tmp_path / "other")
    [fault] = faults_of(prepare, path, parent=parent, at_step=4, amend=True)
    assert fault.startswith("data.shards: their tokenizer")


def test_streams_round_the_budget_down_and_say_so(sized, capsys):
    data = {"packing": "streams", "stream_windows": 4}
    ledger = sized({"a": 103}, data=data, phase=[{"until": 0.5}, {}], train={"steps": 22})
    assert [phase["last_step"] for phase in ledger["phases"]] == [8, 20]
    assert (ledger["sources"]["a"]["total_windows"], ledger["sources"]["a"]["edge_tokens"]) == (
        100,
        25,
    )
    assert "ends at step 20" in capsys.readouterr().err


@pytest.mark.parametrize("packing", ["windows", "streams"])
def test_held_out_rows_come_from_the_split_or_else_the_tail(packing, small_shards, tmp_path):
    data = {
        "val_tail": 0.25,
        "packing": packing,
        "stream_windows": 2 if packing == "streams" else None,
    }
    curriculum = planned(tmp_path, small_shards, data=data)
    tail = byte_ids(TRAIN["é"])
    for name, ids in (("a", byte_ids(VAL["a"])), ("é", tail[len(tail) * 3 // 4 :])):
        windows = (len(ids) - 1) // 8
        inputs, targets = held_out_rows(curriculum, name, 1000)
        assert inputs[targets != -100].tolist() == ids[:-1].tolist()
        assert targets[targets != -100].tolist() == ids[1:].tolist()
        chosen = [0, 1] if packing == "streams" else [0, windows // 2]
        assert (held_out_rows(curriculum, name, 2)[0] == inputs[chosen]).all()
    assert curriculum.plan.pin("a").tail_tokens == 0


def test_little_or_nothing_held_out(small_shards, tmp_path):
    assert held_out_rows(planned(tmp_path, small_shards), "Z", 5)[0].shape == (0, 8)
    ids = byte_ids(TRAIN["Z"]).tolist()
    tail = ids[len(ids) * 98 // 100 :]
    _, targets = held_out_rows(planned(tmp_path, small_shards, data={"val_tail": 0.02}), "Z", 5)
    assert targets.tolist() == [tail[1:] + [-100] * (9 - len(tail))]


def test_a_tail_of_documents_is_whole_ones_and_never_the_first(tmp_path):
    shards = make_shards(tmp_path / "s", {"one": ["only"], "two": ["first", "a long last one"]})
    data = {"packing": "documents", "val_tail": 0.01, "crop": "start"}
    curriculum = planned(tmp_path, shards, data=data, train={"epochs": 1})
    assert [pin.windows for pin in curriculum.plan.pins] == [1, 1]
    assert held_out_rows(curriculum, "two", 5)[0].tolist() == [[*b"a long l"], [*b"ast one\0"]]
    assert len(held_out_rows(curriculum, "one", 5)[0]) == 0


def test_the_command_shows_requested_against_actual(command, small_shards, tmp_path):
    phases = [{"name": "[b]all", "weights": {"a": 1, "Z": 1}}]
    path = write_recipe(tmp_path, small_shards, data={"max_oversample": 1.5}, phase=phases)
    ledger = json.loads(command("plan", path, "--json", "--set", "train.steps=20").stdout)
    assert ledger == plan(path, overrides=["train.steps=20"])
    share = drawn(ledger)[0]["Z"] / 80
    shown = command("plan", path, "--set", "train.steps=20").stdout
    assert share < 0.3 and re.search(rf"Z +50.00% +{share:.2%}", shown) and "[b]all" in shown


def test_planning_imports_nothing_heavy(small_shards, tmp_path):
    script = (
        "import sys; from lmprep.tools.cli import cli; cli(sys.argv[1:], standalone_mode=False); "
        "assert not {'torch', 'numba', 'polars', 'pyarrow', 'sentencepiece'} & set(sys.modules)"
    )
    path = write_recipe(tmp_path, small_shards)
    subprocess.run([sys.executable, "-c", script, "plan", path], check=True, capture_output=True)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("train.batch_size=true", "train.batch_size: takes a value, not true or false"),
        ("optimizer.lr=false", "optimizer.lr: takes a value, not true or false"),
        ("data.seq_len=8.0", "data.seq_len: should be a whole number (got 8.0)"),
        ("optimizer.betas=[0.9]", "optimizer.betas: should be two numbers"),
        ("optimizer.betas=0.9", "optimizer.betas: should be two numbers"),
        ("log.trackers=wandb", "log.trackers: should be a list, in square brackets"),
        ("data.val_tail=0.99", "lower data.seq_len or data.val_tail"),
    ],
)
def test_a_wrong_value_is_explained(sized, override, message):
    with pytest.raises(RecipeError, match=re.escape(message)):
        sized({"a": 20}, [override])


def test_a_faulty_warn_epochs_hides_no_shortage(sized):
    with pytest.raises(RecipeError, match=r"data.warn_epochs: .*\n.*'a' runs out"):
        sized({"a": 5}, ["data.warn_epochs=soon"])


def test_overrides_as_one_string_are_refused(sized):
    with pytest.raises(LmprepError, match=re.escape("pass ['seed=1']")):
        sized({"a": 20}, "seed=1")


@pytest.mark.parametrize("warmup", [10, 11])
def test_a_warm_up_longer_than_the_run_is_warned_of(sized, capsys, warmup):
    sized({"a": 20}, [f"schedule.warmup_steps={warmup}"])
    assert ("never reaches the peak" in capsys.readouterr().err) == (warmup > 10)
