"""`mix`: its laws against made-up truths, its caps against `plan`, and a whole search."""

import json
import random
import shutil

import numpy as np
import pytest
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import lmprep
from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.planning.prepare import prepare
from lmprep.errors import LmprepError
from lmprep.judge.mixture import law, proxies
from lmprep.judge.mixture.results import doubts
from lmprep.judge.mixture.space import MixtureSpace
from lmprep.storage.files import locked
from tests.judge.helpers import quiz_rows, write_rows
from tests.shards.helpers import made_up_shards, make_shards
from tests.train.helpers import write_recipe

SEARCH = {"runs": 5, "proxy_tokens": 1500, "overrides": ["model.layers=1"], "target": "digits"}


def test_the_proposal_is_near_the_best_of_a_grid():
    """The truth has another form than the law."""
    chance, caps = np.random.default_rng(0), np.array([1, 1, 0.1])

    def truths(shares):
        useful = np.array([[1, 0.3, 0], [0, 1, 0.05], [0.02, 0, 1]])
        return 2 + (shares @ useful + 0.01) ** -0.2

    shares = chance.dirichlet([1, 1, 1], 14)
    scores = truths(shares) + chance.normal(0, 0.003, (14, 3))
    best = law.best_shares(
        [law.fit_law(shares, s) for s in scores.T], caps, np.array([0.9, 0.1, 0])
    )
    grid = np.array([[a, 100 - a - c, c] for a in range(91) for c in range(11)]) / 100
    assert best.sum() == pytest.approx(1) and best[2] == pytest.approx(0.1)
    assert truths(best).mean() < truths(grid).mean(1).min() + 0.002
    for column, (low, high) in ((scores[:, 0], (0.98, 1)), (chance.normal(size=14), (-1, 0.7))):
        assert low < law.correlation(law.left_out_predictions(shares, column), column) < high


def test_a_poor_fit_and_a_loss_are_said():
    assert doubts(0.9, {"proposed": 2, "natural": 3, "uniform": 2}) == []
    poor, lost = doubts(0.2, {"proposed": 2, "natural": 3, "uniform": 1.5})
    assert "poor" in poor and lost.endswith("to uniform by 0.5000")


@pytest.fixture(scope="module")
def large_shards(tmp_path_factory):
    sizes = {"huge": 5 * 10**10, "middling": 10**9 + 7, "small": 3 * 10**6}
    return made_up_shards(tmp_path_factory.mktemp("large") / "shards", sizes)


@settings(max_examples=15)
@given(
    st.integers(10**4, 10**8),
    st.lists(st.floats(0, 1), min_size=3, max_size=3),
    st.sampled_from([0.3, 1, 2.5]),
    st.integers(0, 2),
)
def test_plan_accepts_any_proposal_and_nothing_beyond_a_cap(
    large_shards, steps, wishes, cap, phase
):
    recipe = {
        "data": {"shards": str(large_shards), "seq_len": 16, "max_epochs": cap},
        "phase": [{"until": 0.3}, {"until": 0.8}, {}],
        "train": {"steps": steps, "batch_size": 7},
    }
    space = MixtureSpace.of(prepare(recipe), f"phase-{phase + 1}")
    weights = space.within_caps(dict(zip(space.sources, wishes, strict=True)))
    assert sum(weights.values()) == pytest.approx(1)
    prepare(recipe, [proxies.weights_override(space, weights)])
    assume(space.caps["small"] < 0.9)
    more = (space.room["small"] + 5) / space.draws
    with pytest.raises(LmprepError, match="small"):
        prepare(recipe, [proxies.weights_override(space, {"small": more, "huge": 1 - more})])


def test_of_phases_with_one_name_the_longest_is_searched(large_shards):
    full = prepare(
        {
            "data": {"shards": str(large_shards), "seq_len": 16},
            "phase": [{"name": "main", "until": 0.1}, {"name": "main", "until": 0.9}, {}],
            "train": {"steps": 1000, "batch_size": 7},
        }
    )
    assert [MixtureSpace.of(full, name).phase for name in (None, "main", "phase-3")] == [1, 1, 2]


@pytest.mark.parametrize(
    ("data", "until", "steps"),
    [({}, 0.999, 50), ({}, 0.01, 100), ({"packing": "streams"}, 0.8, 2 * 64)],
)
def test_a_proxy_is_long_enough_for_every_phase(large_shards, data, until, steps):
    recipe = {
        "data": {"shards": str(large_shards), "seq_len": 16, **data},
        "phase": [{"until": until}, {}],
        "train": {"steps": 960, "batch_size": 7},
    }
    plan = prepare(recipe, proxies.proxy_overrides(recipe, prepare(recipe), None, [])).plan
    assert (plan.steps, len(plan.segments)) == (steps, 2)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """The target, `digits`, can fill only a fifth of the full run."""
    folder, chance = tmp_path_factory.mktemp("mix"), random.Random(0)

    def texts(letters, count):
        return ["".join(chance.choices(letters, k=39)) for _ in range(count)]

    letters = {"digits": "0123", "letters": "abcdefgh"}
    train = {"digits": texts("0123", 100), "letters": texts("abcdefgh", 900)}
    make_shards(folder / "shards", train, {name: texts(some, 4) for name, some in letters.items()})
    write_rows(folder / "quiz.jsonl", quiz_rows(3))
    write_rows(folder / "left.jsonl", [{"file": "letters/train.jsonl", "row": 3}])
    write_recipe(
        folder,
        data={"withhold": "left.jsonl"},
        train={"steps": 208},
        eval={"tasks": ["quiz.jsonl"]},
    )
    return folder


@pytest.fixture(scope="module")
def found(project):
    """Stopped in the middle of its second proxy, while another process had the first."""
    train_model, started = proxies.train_model, []

    def train_a_little(recipe, folder, **options):
        started.append(folder.name)
        return train_model(recipe, folder, **options, stop_after=7 if started[1:] else None)

    with pytest.MonkeyPatch.context() as patch, locked(project / "search/claims/proxy-000"):
        patch.setattr(proxies, "train_model", train_a_little)
        with pytest.raises(LmprepError, match="the same command resumes"):
            lmprep.mix(project / "recipe.toml", project / "search", **SEARCH)
    assert started == ["proxy-001", "proxy-002"]
    return lmprep.mix(project / "recipe.toml", project / "search", **SEARCH)


def test_a_search_gives_its_target_all_that_the_cap_allows(project, found):
    ledger = lmprep.plan(project / "search/recipe.toml")
    assert (ledger["steps"], ledger["parameters"]) == (
        208,
        lmprep.plan(project / "recipe.toml")["parameters"],
    )
    assert 0.99 < ledger["sources"]["digits"]["epochs"] <= 1
    assert found["weights"]["digits"] == pytest.approx(249 / (208 * 6), abs=1e-4)
    assert found["confirmed"]["proposed"] < found["confirmed"]["natural"]
    assert lmprep.verify(project / "search")["ok"]
    for name, seed in [(each["run"], 1) for each in found["confirmations"].values()] + [
        ("runs/proxy-002", 0)
    ]:
        run = StoredRun(project / "search" / name)
        recipe = run.curriculum.recipe
        assert (recipe.seed, recipe.model.layers, run.step) == (seed, 1, 15)
    assert "resume" in [event["event"] for event in run.events()]
    bits = lmprep.evaluate(run.folder, windows=4)["sources"]["digits"]["bits_per_byte"]
    assert found["proxies"][2]["measured"] == {"digits": pytest.approx(bits)}


@pytest.fixture
def copy(project, found, tmp_path):
    """Of the project and its search, for a test that changes them."""
    return shutil.copytree(project, tmp_path / "project")


def test_another_target_reuses_the_proxies(copy, found, command):
    before = {path.name for path in (copy / "search/runs").iterdir()}
    flags = ["--runs", 5, "--proxy-tokens", 1500, "--set", "model.layers=1", "--json"]
    targets = ["--target", "letters", "--target", "quiz"]
    done = command("mix", copy / "recipe.toml", "-o", copy / "search", *flags, *targets)
    result = json.loads(done.stdout)
    assert result["weights"]["letters"] > found["weights"]["letters"]
    assert list(result["targets"]) == ["letters", "quiz"]
    [new] = {path.name for path in (copy / "search/runs").iterdir()} - before
    assert (
        new.startswith("proposed")
        and "Predicted against" in (copy / "search/report.html").read_text()
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"proxy_tokens": 2000}, "train.tokens of the proxies was 1500, and is 2000"),
        ({"runs": 4}, "at least 5 proxies"),
        ({"target": "digit"}, "did you mean 'digits'"),
        ({"phase": "anneal"}, "has no 'anneal'"),
        ({"out": "."}, "is no search"),
    ],
)
def test_mistakes(project, found, monkeypatch, options, message):
    monkeypatch.chdir(project)
    with pytest.raises(LmprepError, match=message):
        lmprep.mix("recipe.toml", **{"out": "search"} | SEARCH | options)


def test_a_changed_task_is_another_search(copy):
    write_rows(copy / "quiz.jsonl", quiz_rows(4))
    with pytest.raises(LmprepError, match="the hash of 'quiz' was"):
        lmprep.mix(copy / "recipe.toml", copy / "search", **SEARCH)
