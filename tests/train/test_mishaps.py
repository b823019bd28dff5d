"""A state machine: folders are damaged, moved, restored and made again between commands.

Each command must give what an undisturbed run gives, or refuse. And it must not refuse while all
that it needs is intact.
"""

import json
import os
import random
import shutil
from collections import Counter
from pathlib import Path
from types import SimpleNamespace

import pytest

import lmprep
from lmprep.curriculum.accounting.run_folder import checkpoint_path, list_checkpoints
from lmprep.storage.files import LOCK_NAME
from tests.shards.helpers import flip_byte, folder_bytes, make_corpus, random_texts
from tests.train import own_model
from tests.train.helpers import train, write_recipe

TOKENIZER = Path(__file__).parents[1] / "stored/v1/tokenizer"
LAST_STEP = 12
REMAKES = {  # its corpus, and the options of `shard`
    "same": ("corpus", {}),
    "other layout": ("corpus", {"format": "pt", "seq_len": 16}),
    "other rows": ("shifted", {}),
    "other text": ("rewritten", {}),
    "other tokenizer": ("corpus", {"tokenizer": "bytes"}),
    "with bos": ("corpus", {"bos": True}),
}


def remake(base, kind, out):
    corpus, options = REMAKES[kind]
    shutil.rmtree(out, ignore_errors=True)
    lmprep.shard(
        base / corpus, out, workers=1, replace=True, **({"tokenizer": TOKENIZER} | options)
    )


def exported(run, out, **options):
    shutil.rmtree(out, ignore_errors=True)
    step = lmprep.export_model(run, out, format="safetensors", **options)["step"]
    return step, [(out / name).read_bytes() for name in ("model.safetensors", "tokenizer.model")]


@pytest.fixture(scope="module")
def truth(tmp_path_factory):
    """What each command gives at each saved step of a run that nothing happened to."""
    base = tmp_path_factory.mktemp("truth")
    texts, val = random_texts(80, 1, words=16), {"a": random_texts(12, 2, words=16)}
    make_corpus(base / "corpus", {"a": texts}, val)
    make_corpus(base / "shifted", {"a": ["", *texts]}, val)
    make_corpus(base / "rewritten", {"a": texts[::-1]}, val)
    remake(base, "same", base / "shards")
    saves = {"every_steps": 2, "keep": 0}
    recipe = write_recipe(base, model={"family": own_model.FAMILY}, checkpoint=saves)
    train(recipe, base / "run", stop_after=2)
    shutil.copytree(base / "run", base / "young")
    train(recipe, base / "run")
    train(recipe, base / "stranger", "optimizer.lr=0.02")
    saved = {step: checkpoint_path(base / "run", step) for step in range(0, LAST_STEP + 1, 2)}
    return SimpleNamespace(
        base=base,
        recipe=recipe,
        weights={step: (path / "model.safetensors").read_bytes() for step, path in saved.items()},
        exports={step: exported(path, base / "model") for step, path in saved.items()},
        scores={step: lmprep.evaluate(path) for step, path in saved.items()},
        ledgers={step: lmprep.open_stream(recipe).ledger(step) for step in saved},
        losses=losses_in(base / "run"),
        trace=lmprep.trace_step(base / "run", 2),
    )


def losses_in(run):
    return [json.loads(line)["loss"] for line in (run / "metrics.jsonl").read_text().splitlines()]


def content(path):
    return path.read_bytes() if path.exists() else None


class Machine:
    def __init__(self, truth, folder, seed):
        self.truth, self.folder, self.chance = truth, folder, random.Random(seed)
        self.places = {"run": folder / "run", "shards": folder / "shards"}
        self.damage = {"run": {}, "shards": {}}  # what each damaged file was left holding
        self.backup, self.backup_step = shutil.copytree(truth.base / "young", folder / "backup"), 2
        self.outcomes = Counter()
        self.restore_run()
        self.remake_shards("same")

    def hurt(self, part, under=""):
        return any(
            name.startswith(under) and content(self.places[part] / name) == left
            for name, left in self.damage[part].items()
        )

    def has_tokens(self):
        return self.kind in ("same", "other layout", "other rows")

    def has_origins(self):
        return self.kind in ("same", "other layout")

    # ---- Mishaps and repairs

    def damage_a_file(self):
        folder = self.places[part := self.chance.choice(["run", "run", "shards"])]
        latest = checkpoint_path(folder, self.step)
        below = latest if latest.exists() and self.chance.random() < 0.5 else folder
        found = below.rglob("*") if part == "shards" or below == latest else below.iterdir()
        files = {str(p.relative_to(folder)) for p in found if p.is_file() and p.stat().st_size}
        if not (names := sorted(files - {LOCK_NAME} - self.damage[part].keys())):
            return
        path = folder / (name := self.chance.choice(names))
        before = path.stat()
        match self.chance.choice(["flip", "cut", "delete"]):
            case "flip":  # neither the size nor the time of modification gives it away
                flip_byte(path)
                os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
            case "cut":
                os.truncate(path, before.st_size // 2)
            case "delete":
                path.unlink()
        self.damage[part][name] = content(path)

    def lose_or_swap_a_checkpoint(self):
        run = self.places["run"]
        if checkpoints := list_checkpoints(run):
            name = self.chance.choice(checkpoints[-2:]).relative_to(run)
            shutil.rmtree(run / name)
            if self.chance.random() < 0.5:
                shutil.copytree(self.truth.base / "stranger" / name, run / name)
            self.damage["run"][f"{name}/manifest.json"] = content(run / name / "manifest.json")

    def move(self):
        part = self.chance.choice(["run", "shards"])
        (deeper := self.folder / f"place-{self.chance.getrandbits(32)}").mkdir()
        self.places[part] = self.places[part].rename(deeper / part)

    def remake_shards(self, kind=None):
        self.kind, self.damage["shards"] = kind or self.chance.choice(list(REMAKES)), {}
        remake(self.truth.base, self.kind, self.places["shards"])

    def restore_shards(self):
        self.remake_shards("same")

    def back_up_run(self):
        if not self.hurt("run"):
            shutil.rmtree(self.backup)
            shutil.copytree(self.places["run"], self.backup)
            self.backup_step = self.step

    def restore_run(self):
        shutil.rmtree(self.places["run"], ignore_errors=True)
        shutil.copytree(self.backup, self.places["run"])
        self.step, self.damage["run"] = self.backup_step, {}

    # ---- Commands

    def attempt(self, name, command, *, has_shards=True):
        """The result, or None for a refusal, which must have a cause and change nothing."""
        run, told = self.places["run"], self.chance.random() < 0.8 or name == "train"
        before = folder_bytes(run)
        try:
            result = command(run, shards=self.places["shards"] if told else ())
        except lmprep.LmprepError:
            fine = name == "export" or (has_shards and told and not self.hurt("shards"))
            assert self.hurt("run") or not fine
            assert folder_bytes(run) == before
            self.outcomes[name, "refused"] += 1
            return None
        self.outcomes[name, "right"] += 1
        return result

    def check_step(self, step):
        """Only the events tell that a later checkpoint is gone."""
        assert step == self.step or self.hurt("run", "events.jsonl")

    def train(self):
        step, truth = min(self.step + 2, LAST_STEP), self.truth

        def command(run, shards):
            return lmprep.train_model(truth.recipe, run, stop_after=step, shards=shards)

        if result := self.attempt("train", command, has_shards=self.has_tokens()):
            assert content(Path(result["checkpoint"], "model.safetensors")) == truth.weights[step]
            assert losses_in(self.places["run"]) == truth.losses[:step]
            assert not self.hurt("run", "events.jsonl")
            self.step = step

    def evaluate(self):
        if result := self.attempt("eval", lmprep.evaluate, has_shards=self.has_tokens()):
            self.check_step(result["step"])
            assert result == self.truth.scores[result["step"]]

    def export(self):
        def command(run, shards):
            return exported(run, self.folder / "model")

        if result := self.attempt("export", command):
            self.check_step(result[0])
            assert result == self.truth.exports[result[0]]

    def trace(self):
        def command(run, shards):
            return lmprep.trace_step(run, 2, shards=shards)

        if result := self.attempt("trace", command, has_shards=self.has_origins()):
            assert result == self.truth.trace

    def audit(self):
        if result := self.attempt("audit", lmprep.audit, has_shards=self.has_origins()):
            assert result == self.truth.ledgers[self.step]
            assert self.has_origins() and not self.hurt("shards")
            proof = ("metrics.jsonl", "events.jsonl", str(checkpoint_path(Path(), self.step)))
            assert not self.hurt("run", proof)

    def turn(self):
        changes = {
            self.damage_a_file: 6,
            self.lose_or_swap_a_checkpoint: 1,
            self.move: 1,
            self.remake_shards: 2,
            self.restore_shards: 3,
            self.back_up_run: 1,
            self.restore_run: 4,
        }
        self.chance.choices(list(changes), list(changes.values()))[0]()
        commands = [self.train, self.evaluate, self.export, self.trace, self.audit]
        for command in self.chance.sample(commands, 3):
            command()


@pytest.mark.slow
def test_every_command_is_right_or_refuses(truth, tmp_path):
    outcomes = Counter()
    for seed in range(int(os.environ.get("LMPREP_TEST_SEEDS", 4))):
        machine = Machine(truth, tmp_path / f"seed-{seed}", seed)
        for _ in range(20):
            machine.turn()
        outcomes += machine.outcomes
    assert len(outcomes) == 10 and min(outcomes.values()) >= 3, outcomes
