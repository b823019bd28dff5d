"""`lmprep compare` as a function."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from pydantic import NonNegativeInt, PositiveInt

from lmprep.curriculum.accounting.run_folder import ShardPaths, StoredRun
from lmprep.curriculum.accounting.scores import (
    HeldOutScores,
    overall_score,
    own_scores,
    warn_of_few_tokens,
)
from lmprep.curriculum.accounting.task_scores import (
    TaskScores,
    bits_of,
    task_score,
    warn_of_weak_scores,
)
from lmprep.curriculum.order.packings.base import HeldOutTokens
from lmprep.curriculum.order.rows import rows_at
from lmprep.curriculum.planning.eval_files import EvalFiles
from lmprep.errors import LmprepError
from lmprep.judge.comparison.differences import differing, recipe_values, seed_groups, short_names
from lmprep.judge.comparison.intervals import Ratio, difference, pooled_difference
from lmprep.judge.comparison.results import (
    TASK_MEASURES,
    TEXT_MEASURES,
    ComparedRun,
    Comparison,
    LeftOut,
    SeedGroup,
    Spread,
)
from lmprep.judge.comparison.shared_text import SharedText, draws_no_more, same_tokens
from lmprep.judge.evaluating import MOST_TOKENS, TaskPaths, recipe_files
from lmprep.judge.loaded import LoadedRun, diverged, loaded
from lmprep.models.base import IGNORE
from lmprep.prep.inputs.options import as_list
from lmprep.prep.tasks.files import read_tasks
from lmprep.progress import note, warn
from lmprep.storage.files import StrPath
from lmprep.train.devices.world import World, join_world
from lmprep.train.evaluation.held_out_loss import counted
from lmprep.train.evaluation.tasks import EncodedTask
from lmprep.train.evaluation.texts import ByteCounter, TextRows
from lmprep.train.result import size_of

Ratios = dict[str, dict[str, Ratio]]  # by source or task, then by measure


class _Scored(NamedTuple):
    """One run's figures, and the parts that they are made of."""

    sources: HeldOutScores
    source_ratios: Ratios
    tasks: TaskScores
    task_ratios: Ratios


def _shared_texts(
    runs: list[StoredRun], files: EvalFiles, most_tokens: int, world: World
) -> tuple[dict[str, SharedText], list[LeftOut]]:
    first, left_out = runs[0].curriculum, list[LeftOut]()
    world.on_leader(lambda: first.check_tokens(held_out_only=True))
    texts = {name: SharedText.held_out(first, name, most_tokens) for name in first.plan.sources}
    texts |= {name: SharedText.outside(first, found, most_tokens) for name, found in files.texts}
    texts = {name: text for name, text in texts.items() if text.tokens}
    for run in runs:
        theirs = run.curriculum
        covered = draws_no_more(theirs, first)
        has_shards = all(theirs.homes[name].exists() for name in theirs.drawn)
        if not (covered or has_shards) and world.leads:
            warn(f"the shards of {run.path} are gone, so it may have trained on the scored text")
        for name, text in texts.items():
            search = has_shards and (not covered or (text.pin is None and run is runs[0]))
            try:
                count, reason = text.leave_out_seen(theirs, search=search), "in its training data"
                text.drop_empty()
                if text.tokens and not same_tokens(first, theirs):
                    text.read_by(theirs)
            except LmprepError as error:
                count, reason = len(text.starts), f"it cannot read them: {error}"
                text.stops = text.firsts
                text.drop_empty()
            if count:
                left_out.append(
                    {"source": name, "run": str(run.path), "documents": count, "reason": reason}
                )
    return {name: text for name, text in texts.items() if text.tokens}, left_out


def _score_texts(run: LoadedRun, texts: Mapping[str, SharedText]) -> tuple[HeldOutScores, Ratios]:
    """Each run cuts the text into rows as it does its own held-out text."""
    curriculum, scores, ratios = run.curriculum, HeldOutScores(), Ratios()
    counter, seq_len = ByteCounter(curriculum), curriculum.plan.seq_len
    for name, text in texts.items():
        tokens = text.read_by(curriculum)
        spans = curriculum.packing.held_out_spans(HeldOutTokens(tokens, 0), tokens.tokens)
        inputs, targets = rows_at(tokens, spans, seq_len, masked=text.is_masked)
        if not (real := targets != IGNORE).any():
            continue
        documents = (tokens.documents, text.total_documents)
        counts = documents if text.whole.documents is not None else (None, None)
        rows = TextRows(inputs, targets, round(int(real.sum()) * text.scale), *counts)
        losses = run.scorer().token_losses(name, rows)[real].astype(np.float64)
        scores[name] = counted(float(losses.sum()), rows, counter)
        if text.pin is None:
            scores[name]["outside"] = True
        places = (spans.start[:, None] + 1 + np.arange(seq_len))[real]
        passages = text.passages()
        unit = _passage_numbers(tokens.document_bounds(), passages, places)
        nats, targets, sizes = (
            np.bincount(unit, values, passages.sum())
            for values in (losses, None, counter.sizes(rows))
        )
        ratios[name] = {"loss": Ratio(nats, targets)}
        if scores[name]["bits_per_byte"] is not None:
            ratios[name]["bits_per_byte"] = Ratio(nats / math.log(2), sizes)
    return scores, ratios


def _passage_numbers(bounds: np.ndarray, passages: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Each document is cut into its number of equal passages."""
    document = bounds.searchsorted(places, "right") - 1
    within = (places - bounds[document]) * passages[document] // np.diff(bounds)[document]
    return (passages.cumsum() - passages)[document] + within


def _score_tasks(run: LoadedRun, tasks: Sequence[EncodedTask]) -> tuple[TaskScores, Ratios]:
    scores, ratios = TaskScores(), Ratios()
    for task in tasks:
        answers = task.answers(run.asker(), shows_progress=True)
        bits, sizes, right, right_norm = np.array(
            [[bits_of(a), a["bytes"], a["correct"], a["correct_norm"]] for a in answers]
        ).T
        each = np.ones(len(answers))
        parts = Ratio(bits, sizes), Ratio(right, each), Ratio(right_norm, each)
        scores[task.name] = task_score(answers)
        ratios[task.name] = dict(zip(TASK_MEASURES, parts, strict=True))
    return scores, ratios


def _overall_differences(first: _Scored, other: _Scored, measures: list[str]) -> dict[str, Any]:
    own, found = own_scores(first.sources), {}
    before, after = (cast(Any, overall_score(each.sources)) for each in (first, other))
    for measure in measures:
        if before[measure] is not None and after[measure] is not None:
            pairs = [
                (first.source_ratios[n][measure], other.source_ratios[n][measure]) for n in own
            ]
            weights = [
                ratio.bottoms.sum() * score["total_tokens"] / score["tokens"]
                for (ratio, _), score in zip(pairs, own.values(), strict=True)
            ]
            found[measure] = pooled_difference(after[measure] - before[measure], pairs, weights)
    return found


def _with_differences(
    scores: Mapping[str, Any], ours: Ratios, firsts: Ratios, measures: Sequence[str]
) -> dict[str, Any]:
    def differences(name: str) -> dict[str, Any]:
        both = [m for m in measures if m in ours[name] and m in firsts[name]]
        return {m: difference(firsts[name][m], ours[name][m]) for m in both}

    return {name: score | {"difference": differences(name)} for name, score in scores.items()}


def _entry(
    run: StoredRun, scored: _Scored, base: StoredRun, first: _Scored, settings: dict[str, Any]
) -> ComparedRun:
    overall: Any = overall_score(scored.sources)
    sources: Any = scored.sources
    tasks: Any = scored.tasks
    if run is not base:
        measures = list(TEXT_MEASURES[: 2 if same_tokens(base.curriculum, run.curriculum) else 1])
        sources = _with_differences(sources, scored.source_ratios, first.source_ratios, measures)
        tasks = _with_differences(tasks, scored.task_ratios, first.task_ratios, TASK_MEASURES)
        overall = overall and overall | {
            "difference": _overall_differences(first, scored, measures)
        }
    return {
        "run": str(run.path),
        "step": run.step,
        "tokens": run.progress.tokens,
        **size_of(run),
        "settings": settings,
        "overall": overall,
        "sources": sources,
        "tasks": tasks,
    }


def _seed_group(runs: Sequence[ComparedRun]) -> SeedGroup:
    def spreads(scores: Sequence[Any], measures: Sequence[str]) -> dict[str, Spread]:
        values = {m: [score[m] for score in scores] for m in measures if scores[0]}
        return {
            measure: {"mean": statistics.fmean(found), "std": statistics.stdev(found)}
            for measure, found in values.items()
            if None not in found
        }

    sources, tasks = runs[0]["sources"], runs[0]["tasks"]
    return {
        "runs": [run["run"] for run in runs],
        "overall": spreads([run["overall"] for run in runs], TEXT_MEASURES),
        "sources": {
            n: spreads([run["sources"][n] for run in runs], TEXT_MEASURES) for n in sources
        },
        "tasks": {n: spreads([run["tasks"][n] for run in runs], TASK_MEASURES) for n in tasks},
    }


def _check_tokenizers(runs: list[StoredRun]) -> None:
    first = runs[0].curriculum
    for run in runs[1:]:
        if same_tokens(first, run.curriculum):
            continue
        for each in (runs[0], run):
            if each.curriculum.tokenizer_info is None:
                raise LmprepError(
                    f"{runs[0].path} and {run.path} have different tokens, and {each.path} has no "
                    "tokenizer to turn them into text; import its shards with --tokenizer"
                )
            if why := ByteCounter(each.curriculum).why_unknown:
                warn(f"{each.path} has no bits per byte on text, and losses do not compare: {why}")


def _opened(runs: Sequence[StrPath], shards: ShardPaths) -> list[StoredRun]:
    """A run that had the first one's shards finds them in the same place."""
    stored = [StoredRun(runs[0], shards), *map(StoredRun, runs[1:])]
    first = stored[0].curriculum
    for run in stored[1:] if shards else ():
        pins = {(pin.name, pin.identity) for pin in run.curriculum.plan.pins}
        moved = [pin.name for pin in first.plan.pins if (pin.name, pin.identity) in pins]
        run.curriculum.move_sources({name: first.homes[name] for name in moved})
    _check_tokenizers(stored)
    return stored


def compare(
    runs: Sequence[StrPath],
    *,
    task: TaskPaths = (),
    shots: NonNegativeInt | None = None,
    limit: PositiveInt | None = None,
    windows: PositiveInt | None = None,
    device: str = "auto",
    shards: ShardPaths = (),
) -> Comparison:
    """Score runs or checkpoints on the first one's held-out text, outside texts and tasks.

    `task` names files in the place of its tasks. `windows` is the most of its windows per source,
    by default 10 million tokens. `shards` says where its shards are, if they have moved.
    """
    if len(runs) < 2:
        raise LmprepError("name at least two runs; `lmprep eval` scores one")
    names = short_names([str(run) for run in runs])
    with join_world(device) as world:
        stored = _opened(runs, shards)
        first = stored[0].curriculum
        files, tasks = recipe_files(stored[0], world), read_tasks(as_list(task))
        if not tasks:
            tasks, limit = files.tasks, limit or first.recipe.eval.limit
            shots = first.recipe.eval.shots if shots is None else shots
        most_tokens = windows * first.plan.seq_len if windows else MOST_TOKENS
        texts, left_out = dict[str, SharedText](), list[LeftOut]()
        if not tasks or first.has_shards:
            texts, left_out = _shared_texts(stored, files, most_tokens, world)
        elif world.leads:
            warn(f"the shards of {runs[0]} are gone, so only tasks are scored; see --shards")
        for each in left_out if world.leads else ():
            warn(
                f"{each['documents']:,} documents of {each['source']} are left out because of "
                f"{each['run']}: {each['reason']}"
            )
        if not (texts or tasks):
            raise LmprepError(
                f"{runs[0]} holds out no text that all runs can be scored on; name a task with "
                "--task, or train them all from one corpus with a held-out split"
            )
        scored = []
        for name, run in zip(names, stored, strict=True):
            if world.leads:
                note(f"Scoring {name}")
            encoded = [EncodedTask(each, run.curriculum, shots or 0, limit) for each in tasks]
            with loaded(run, world) as model:
                scored.append(_Scored(*_score_texts(model, texts), *_score_tasks(model, encoded)))
            del model
            ratios = [*scored[-1].source_ratios.values(), *scored[-1].task_ratios.values()]
            if not all(np.isfinite(r.tops).all() for each in ratios for r in each.values()):
                raise diverged(run)
        for name in [name for name in texts if any(name not in s.sources for s in scored)]:
            for some in scored:  # it is too short for the packing of one of them
                some.sources.pop(name, None)
        if world.leads:
            warn_of_few_tokens(scored[0].sources)
            warn_of_weak_scores(scored[0].tasks)
    keys = differing(values := [recipe_values(run.curriculum) for run in stored])
    entries = [
        _entry(run, found, stored[0], scored[0], {key: own.get(key) for key in keys})
        for run, found, own in zip(stored, scored, values, strict=True)
    ]
    seeds = [_seed_group([entries[number] for number in group]) for group in seed_groups(stored)]
    return {"runs": entries, "differences": keys, "seeds": seeds, "left_out": left_out}
