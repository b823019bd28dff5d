"""`lmprep mix` as a function."""

import math
import os
from collections.abc import Sequence
from pathlib import Path
from statistics import fmean
from typing import Any, cast

import numpy as np
from pydantic import PositiveInt

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.accounting.run_recipe import recipe_text, write_recipe, write_withheld
from lmprep.curriculum.accounting.search_folder import RUNS_NAME, SearchManifest
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.eval_files import EvalFiles, eval_files_of
from lmprep.curriculum.planning.prepare import prepare
from lmprep.curriculum.recipe.tables import Overrides, RecipeLike, override_list
from lmprep.errors import LmprepError, suggest
from lmprep.judge.mixture import law
from lmprep.judge.mixture.proxies import (
    Job,
    Proxies,
    claimed,
    pin_search,
    proxy_overrides,
    weights_override,
)
from lmprep.judge.mixture.results import EFFECT_STEP, MixResult, Scores, doubts
from lmprep.judge.mixture.space import MixtureSpace, Weights
from lmprep.prep.inputs.options import as_list
from lmprep.progress import note, warn
from lmprep.storage.files import StrPath, hash_json
from lmprep.storage.manifests import MANIFEST_NAME
from lmprep.units import parse_count


def _targets(proxy: Curriculum, files: EvalFiles, wanted: Sequence[str]) -> list[str]:
    sources = proxy.plan.sources
    scored = [name for name in sources if proxy.packing.held_out_targets(proxy.held_out(name))]
    known = [*scored, *(each.name for each in files.texts), *(each.name for each in files.tasks)]
    if not known:
        raise LmprepError(
            "nothing is held out, so no mixture can be scored; set data.val_tail, or name files "
            "in eval.texts or eval.tasks"
        )
    for name in wanted:
        if name not in known:
            raise LmprepError(
                f"--target: {name!r} is no source with held-out text, and is not in eval.texts or "
                f"eval.tasks; {suggest(name, known)}"
            )
    return list(dict.fromkeys(wanted)) or known


def _last_scores(run: StoredRun) -> dict[str, Any]:
    return run.evaluations().get(run.step, {}) | run.task_results().get(run.step, {})


def _measured(run: StoredRun, measures: dict[str, str]) -> Scores:
    scores = _last_scores(run)
    found = {name: scores.get(name, {}).get(measure) for name, measure in measures.items()}
    if bad := [name for name, value in found.items() if value is None or not math.isfinite(value)]:
        raise LmprepError(f"{run.path} has no score for {bad[0]!r}; name others with --target")
    return found


def _drawn(run: StoredRun, space: MixtureSpace) -> Weights:
    segment = run.curriculum.plan.segments[space.phase]
    return {name: segment.quotas.get(name, 0) / segment.draws for name in space.sources}


def _measures(run: StoredRun, targets: Sequence[str]) -> dict[str, str]:
    scores = _last_scores(run)
    unsized = [name for name in targets if "bytes_unknown" in scores.get(name, {})]
    if unsized:
        why = scores[unsized[0]]["bytes_unknown"]
        warn(f"the loss per token stands in for bits per byte on {', '.join(unsized)}, as {why}")
    return {name: "loss" if name in unsized else "bits_per_byte" for name in targets}


def _confirming_jobs(space: MixtureSpace, proposed: Weights, seed: int) -> dict[str, Job]:
    """Other targets or more proxies give another proposal, which must not meet this one's run."""
    return {
        "proposed": Job(f"proposed-{hash_json(proposed)[:8]}", proposed, seed),
        "natural": Job("natural", space.natural, seed),
        "uniform": Job("uniform", space.uniform, seed),
    }


def _search(proxies: Proxies, proxy: Curriculum, runs: int, targets: list[str]) -> MixResult:
    space, seed = proxies.space, proxy.recipe.seed
    # One seed for all: they start from the same weights, so that only their mixtures differ.
    jobs = [Job(f"proxy-{n:03}", space.sampled(seed, n), seed) for n in range(runs)]
    trained = proxies.trained(jobs, "Proxy")
    measures = _measures(trained[0], targets)
    drawn, measured = [_drawn(r, space) for r in trained], [_measured(r, measures) for r in trained]
    shares, scores = (np.array([list(each.values()) for each in t]) for t in (drawn, measured))

    note(f"Fitting a law for each of {len(targets)} targets")
    laws = [law.fit_law(shares, column) for column in scores.T]
    predicted = np.stack([law.left_out_predictions(shares, column) for column in scores.T], axis=1)
    caps, start = (np.array(list(each.values())) for each in (space.caps, space.uniform))
    best = law.best_shares(laws, caps, start)
    weights = space.within_caps(dict(zip(space.sources, best, strict=True)))

    confirming = _confirming_jobs(space, weights, (seed + 1) % 2**63)
    confirmed_runs = proxies.trained(list(confirming.values()), "Confirming run")
    checks = {
        n: _measured(run, measures) for n, run in zip(confirming, confirmed_runs, strict=True)
    }
    confirmed = {name: fmean(found.values()) for name, found in checks.items()}
    fit = law.correlation(predicted.mean(1), scores.mean(1))

    def named(names: Sequence[str], values: np.ndarray) -> dict[str, float]:
        return dict(zip(names, values.tolist(), strict=True))

    return {
        "weights": weights,
        "fit": fit,
        "confirmed": confirmed,
        "phase": space.name,
        "caps": space.caps,
        "proxy_tokens": trained[0].progress.tokens,
        "targets": {
            name: {
                "measure": measures[name],
                "fit": law.correlation(predicted[:, n], scores[:, n]),
                "effects": named(space.sources, law.effects(laws[n], best, EFFECT_STEP)),
            }
            for n, name in enumerate(targets)
        },
        "proxies": [
            {
                "run": f"{RUNS_NAME}/{job.name}",
                "weights": drawn[n],
                "measured": measured[n],
                "predicted": named(targets, predicted[n]),
            }
            for n, job in enumerate(jobs)
        ],
        "confirmations": {
            name: {
                "run": f"{RUNS_NAME}/{job.name}",
                "weights": job.weights,
                "measured": checks[name],
            }
            for name, job in confirming.items()
        },
        "warnings": doubts(fit, confirmed),
    }


def _write_result(out: Path, proposed: Curriculum, result: MixResult) -> None:
    _, settings = recipe_text(proposed, out, whole_history=True).split("\n", 1)
    remarks = [f"`lmprep mix` chose the weights of {result['phase']!r}.", *result["warnings"]]
    text = "".join(f"# {remark}\n" for remark in remarks) + settings
    for _ in claimed(out, ["search"]):
        earlier = SearchManifest.read(out) if (out / MANIFEST_NAME).exists() else None
        SearchManifest(
            result=cast(dict[str, Any], result),
            recipe_file=write_recipe(out, text, earlier.recipe_file if earlier else None),
            withheld_file=write_withheld(out, proposed.plan),
            recipe_folder=os.path.relpath(proposed.recipe_folder, out.resolve()),
        ).write(out)


def mix(
    recipe: RecipeLike,
    out: StrPath,
    *,
    runs: PositiveInt | None = None,
    proxy_tokens: int | str | None = None,
    overrides: Overrides = (),
    target: str | Sequence[str] = (),
    phase: str | None = None,
) -> MixResult:
    """Search for the weights of one phase with short proxy runs, and write `out/recipe.toml`.

    `overrides` apply to the proxies alone. `target` names the sources, outside texts and tasks
    whose mean bits per byte is to be lowest; by default all. Calling it again resumes, and several
    processes may call it at once.
    """
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        raise LmprepError("mix does not run under torchrun; start it once for each GPU instead")
    tokens = None if proxy_tokens is None else parse_count(proxy_tokens)
    if tokens is not None and tokens < 1:
        raise LmprepError(f"--proxy-tokens must be at least 1, not {tokens}")
    full = prepare(recipe)
    space = MixtureSpace.of(full, phase)
    if phase is None and len(full.plan.segments) > 1:
        note(f"Searching the longest phase, {space.name!r}; --phase names another")
    count = len(space.sources)
    if (runs := runs or 3 * (count + 1)) < (least := law.least_runs(count)):
        raise LmprepError(f"--runs: {count} sources need at least {least} proxies, not {runs}")
    settings = proxy_overrides(recipe, full, tokens, override_list(overrides))
    proxy = prepare(recipe, [*settings, weights_override(space, space.uniform)])
    files = eval_files_of(proxy)
    targets = _targets(proxy, files, as_list(target))
    if (folder := Path(out)).is_file():
        raise LmprepError(f"{out} is a file; name a folder with -o")
    pin_search(folder, full, proxy, space.name, files)
    result = _search(Proxies(recipe, settings, space, folder), proxy, runs, targets)
    _write_result(folder, prepare(recipe, [weights_override(space, result["weights"])]), result)
    for message in result["warnings"]:
        warn(message)
    return result
