"""Ranks that differ give one process's result, or a refusal. They never hang."""

import json

import pytest

from lmprep.curriculum.accounting.run_folder import StoredRun
from tests.shards.helpers import make_shards
from tests.train.helpers import losses, run_python, tiny_shards, train, write_recipe

pytestmark = pytest.mark.slow

SAME_USE = '"fsdp" needs every rank to use the same parameters'
MODELS = {
    ("plain", "fsdp"): None,
    ("experts", "ddp"): None,
    ("experts", "fsdp"): SAME_USE,
    ("listed-experts", "fsdp"): SAME_USE,
    ("running-mean", "ddp"): "the buffer net.norm.running_mean differs",
}
DIFFERENCES = {
    "optimizer.lr": {"overrides": {"optimizer.lr": 0.02}},
    "seed": {"overrides": ["seed=1"]},
    "train.steps": {"overrides": ["train.steps=5"]},
    "--stop-after": {"stop_after": 3},
    "the tokens of 'code'": None,
    "on rank 1: ": {"overrides": ["data.shards=nowhere"]},
}


@pytest.fixture(scope="module")
def endings(tmp_path_factory):
    root = tmp_path_factory.mktemp("uneven")
    shards, jobs = tiny_shards(root / "shards"), {}
    for kind, mode in MODELS:
        tables = {
            "model": {"family": "tests.train.uneven_ranks:build", "kind": kind},
            "train": {"batch_size": 2, "micro_batch_size": 1, "parallel": mode},
        }
        folder = root / f"{kind}-{mode}"
        job = {"recipe": write_recipe(folder, shards, **tables), "out": folder / "two"}
        jobs[folder.name] = [job, job]
    recipe = write_recipe(root, shards)
    other = make_shards(root / "other", {"prose": ["abc " * 900], "code": ["xyz " * 900]})
    for name, options in DIFFERENCES.items():
        job = {"recipe": recipe, "out": root / "never"}
        jobs[name] = [job, job | (options or {"shards": other})]
    done = run_python("-m", "tests.train.uneven_ranks", json.dumps(jobs, default=str), ranks=2)
    return root, json.loads(done.stdout)


@pytest.mark.parametrize(("kind", "mode"), MODELS)
def test_a_users_model_equals_one_process_or_is_refused(endings, kind, mode):
    folder = endings[0] / f"{kind}-{mode}"
    if refusal := MODELS[kind, mode]:
        assert refusal in endings[1][folder.name]
    else:
        one = train(folder / "recipe.toml", folder / "one")
        assert losses(StoredRun(folder / "two")) == pytest.approx(losses(one), abs=1e-4)


@pytest.mark.parametrize("name", DIFFERENCES)
def test_ranks_that_disagree_are_refused_before_anything_is_written(endings, name):
    assert name in endings[1][name] and not (endings[0] / "never").exists()
