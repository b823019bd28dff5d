"""What a run has logged, as curves by step."""

from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.accounting.scores import ALL, overall_score

Curves = dict[str, dict[int, float]]  # by name, then step


def logged(run: StoredRun, *keys: str) -> Curves:
    lines = [line for line in run.metrics() if line["step"] <= run.step]
    return {key: {n["step"]: n[key] for n in lines if n.get(key) is not None} for key in keys}


def _by_name(results: Mapping[int, Mapping[str, Any]], measure: str, last: int) -> Curves:
    curves: Curves = defaultdict(dict)
    for step, scores in sorted(results.items()):
        for name, score in scores.items():
            if step <= last and score and score[measure] is not None:
                curves[name][step] = score[measure]
    return dict(curves)


def held_out_curves(run: StoredRun, measure: str) -> Curves:
    """Under `ALL`, that of all sources together."""
    found = {step: {ALL: overall_score(s)} | s for step, s in run.evaluations().items()}
    return _by_name(found, measure, run.step)


def task_curves(run: StoredRun, measure: str) -> Curves:
    return _by_name(run.task_results(), measure, run.step)
