"""How the recipes of some runs differ. None of it needs torch."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.run_folder import StoredRun
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.sharing import shared_settings
from lmprep.curriculum.recipe.tables import key_text, value_text
from lmprep.errors import LmprepError
from lmprep.storage.files import hash_json
from lmprep.tables import Table

_ONLY_WATCH = ("checkpoint.", "eval.", "log.")


def _leaves(value: Any, *where: str | int) -> Iterator[tuple[str, Any]]:
    if isinstance(value, dict) or where == ("phase",):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, *where, key)
    elif value is not None:
        yield key_text(*where), value


def recipe_values(curriculum: Curriculum) -> dict[str, Any]:
    """By key, as `--set` takes it. Shards are known by their tokens, wherever they lie."""
    pins = [[pin.name, pin.identity, pin.val_identity] for pin in curriculum.plan.pins]
    tokens = f"tokens {hash_json(pins)[:8]}"
    return dict(_leaves(curriculum.recipe.model_dump(mode="json"))) | {"data.shards": tokens}


def shareable_values(curriculum: Curriculum) -> dict[str, Any]:
    """For a page: a hash stands in for free text, which may be a path or a secret."""
    shown = {"data.shards", *dict(_leaves(shared_settings(curriculum.recipe)))}
    values = recipe_values(curriculum).items()
    return {key: v if key in shown else f"text {hash_json(v)[:8]}" for key, v in values}


def differing(values: Sequence[dict[str, Any]]) -> list[str]:
    keys = dict.fromkeys(key for each in values for key in each)
    return [key for key in keys if any(each.get(key) != values[0].get(key) for each in values)]


def differences_table(names: Sequence[str], values: Sequence[dict[str, Any]]) -> Table:
    def text(value: Any) -> str:
        return value[:40] if isinstance(value, str) else value_text(value)[:40]

    rows = [[key, *(text(each.get(key)) for each in values)] for key in differing(values)]
    return Table(["key", *names], rows, "Where the recipes differ")


def seed_groups(runs: Sequence[StoredRun]) -> list[list[int]]:
    """The numbers of runs that were trained alike, and for as long, but for their seeds."""
    groups: dict[str, dict[int, int]] = defaultdict(dict)
    for number, run in enumerate(runs):
        values = recipe_values(run.curriculum)
        seed = values.pop("seed")
        training = {key: v for key, v in values.items() if not key.startswith(_ONLY_WATCH)}
        plan = run.curriculum.plan.plain()
        history = [run.step, plan["amendments"], plan.get("withholdings"), _origin(run)]
        groups[hash_json([sorted(training.items()), history])].setdefault(seed, number)
    return [list(group.values()) for group in groups.values() if len(group) > 1]


def _origin(run: StoredRun) -> str | None:
    started_from = getattr(run.manifest, "started_from", None)
    return started_from and str((run.folder / started_from).resolve())


def short_names(paths: Sequence[str | Path]) -> list[str]:
    """As few of the paths' last parts as tell them apart."""
    parts = [Path(path).resolve().parts for path in paths]
    for number, each in enumerate(parts):
        if each in parts[:number]:
            raise LmprepError(f"{paths[number]} is named twice; name each run once")
    for depth in range(1, max(map(len, parts))):
        if len(names := ["/".join(each[-depth:]) for each in parts]) == len(set(names)):
            return names
    return list(map(str, paths))
