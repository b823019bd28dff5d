"""Trains a search's short runs. Any number of processes may share its folder."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import pairwise
from pathlib import Path
from typing import Any, NamedTuple

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.accounting.run_logs import EVENTS_NAME, read_log
from lmprep.curriculum.accounting.run_recipe import RECIPE_NAME
from lmprep.curriculum.accounting.search_folder import CLAIMS_NAME, RUNS_NAME, SEARCH_NAME
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.eval_files import EvalFiles
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.settings import exact
from lmprep.curriculum.recipe.tables import RecipeLike, key_text, value_text
from lmprep.errors import LmprepError, listed
from lmprep.judge.comparison.differences import differing, recipe_values
from lmprep.judge.mixture.space import MixtureSpace, Weights
from lmprep.progress import note
from lmprep.storage.files import hash_json, locked, read_json, write_atomic
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.train.training import train_model

PROXY_PART = 20  # by default, a proxy has this part of the full run's tokens
_LEAST_STEPS = 50
_POLL_SECONDS = 0.5
_MACHINE_KEYS = ("train.device", "train.micro_batch_size", "train.compile", "checkpoint.", "log.")
# A proxy is scored once, at its end; and a rounding in its other batches must not overdraw a cap.
_FOR_PROXIES = (
    "eval.every_steps=0",
    "checkpoint.keep=1",
    "checkpoint.keep_best=false",
    "checkpoint.milestone_steps=0",
    "checkpoint.mirror=",
    "log.trackers=[]",
    "data.on_exhausted=rebalance",
    "data.warn_epochs=0",
)


class Job(NamedTuple):
    name: str
    weights: Weights
    seed: int


def weights_override(space: MixtureSpace, weights: Weights) -> str:
    return f"{key_text('phase', space.phase, 'weights')}={value_text(weights)}"


def _steps_for_phases(full: Curriculum) -> int:
    """Enough that no phase is empty. Their ends are rounded down, so the last never is."""
    bounds = [exact(0), *(exact(phase.until or 1) for phase in full.recipe.phase[:-1])]
    shortest = min((end - start for start, end in pairwise(bounds)), default=1)
    return math.ceil(1 / shortest) * full.plan.run_length


def proxy_overrides(
    recipe: RecipeLike, full: Curriculum, tokens: int | None, users: Sequence[str]
) -> list[str]:
    """All that makes the recipe a proxy, but for its weights. The user's come last."""
    data, plan = full.recipe.data, full.plan
    steps = min(max(plan.steps // PROXY_PART, _LEAST_STEPS, _steps_for_phases(full)), plan.steps)
    default = steps * full.recipe.train.batch_size * data.seq_len
    ours = [*_FOR_PROXIES, f"train.tokens={tokens or default}"]
    ours += [] if full.recipe.eval.windows else ["eval.windows=64"]
    if any(each.replace(" ", "").startswith(("train.tokens=", "train.steps=")) for each in users):
        if tokens:
            raise LmprepError("--proxy-tokens and --set both give the proxies a budget; keep one")
        ours.remove(f"train.tokens={default}")
    steps = prepare(recipe, [*ours, "schedule.warmup_steps=0", *users]).plan.steps
    warmup = -(-full.recipe.schedule.warmup_steps * steps // plan.steps)
    scaled = [f"schedule.warmup_steps={warmup}", f"log.every_steps={max(steps // 10, 1)}"]
    return [*ours, *scaled, *users]


def pin_search(
    out: Path, full: Curriculum, proxy: Curriculum, phase: str, files: EvalFiles
) -> None:
    """Record what is searched, or refuse a folder whose runs were made for another search."""
    asked: dict[str, Any] = {"--phase": phase}
    contents = {name: documents.to_pylist() for name, documents in files.texts}
    contents |= {task.name: [each.question for each in task.examples] for task in files.tasks}
    asked |= {f"the hash of {name!r}": hash_json(rows) for name, rows in contents.items()}
    for owner, curriculum in (("the recipe", full), ("the proxies", proxy)):
        values = recipe_values(curriculum).items()
        asked |= {f"{key} of {owner}": v for key, v in values if not key.startswith(_MACHINE_KEYS)}
    taken = [name for name in (MANIFEST_NAME, RECIPE_NAME, RUNS_NAME) if (out / name).exists()]
    if taken and not (out / SEARCH_NAME).exists():
        raise LmprepError(f"{out} holds {taken[0]}, and is no search; name a new folder with -o")
    for _ in claimed(out, ["search"]):
        if not (out / SEARCH_NAME).exists():
            write_atomic(out / SEARCH_NAME, json.dumps(asked, indent=1) + "\n")
    stored = read_json(out / SEARCH_NAME, "restore it from a copy")
    changes = [
        f"{key} was {value_text(stored.get(key))}, and is {value_text(asked.get(key))}"
        for key in differing([stored, asked])
    ]
    if changes:
        raise LmprepError(
            f"{out} holds another search; name a new folder with -o:{listed(changes)}"
        )


def claimed(out: Path, names: Sequence[str]) -> Iterator[str]:
    """Each name once, while no other process has it. Those that are busy come last."""
    waiting, said = list(names), False
    while waiting:
        busy, why = [], ""
        for name in waiting:
            with ExitStack() as stack:
                try:
                    stack.enter_context(locked(out / CLAIMS_NAME / name))
                except LmprepError as error:
                    busy.append(name)
                    why = str(error).partition("; ")[0]
                    continue
                yield name
        if busy == waiting:
            if not said:
                note(f"Waiting: {why}")
            said = True
            time.sleep(_POLL_SECONDS)
        waiting = busy


def _is_finished(run: Path) -> bool:
    return any(event.get("event") == "finish" for event in read_log(run / EVENTS_NAME))


class Proxies(NamedTuple):
    recipe: RecipeLike
    overrides: list[str]
    space: MixtureSpace
    out: Path

    def trained(self, jobs: Sequence[Job], label: str) -> list[StoredRun]:
        """Each job's run, once this or another process has finished it."""
        by_name = {job.name: job for job in jobs}
        for name in claimed(self.out, list(by_name)):
            job, folder = by_name[name], self.out / RUNS_NAME / name
            if _is_finished(folder):
                continue
            shares = ", ".join(f"{source} {share:.1%}" for source, share in job.weights.items())
            note(f"{label} {jobs.index(job) + 1} of {len(jobs)}: {shares}")
            own = [f"seed={job.seed}", weights_override(self.space, job.weights)]
            result = train_model(self.recipe, folder, overrides=[*self.overrides, *own])
            if result["stopped_by"]:
                raise LmprepError(f"stopped by {result['stopped_by']}; the same command resumes")
        return [StoredRun(self.out / RUNS_NAME / job.name) for job in jobs]
