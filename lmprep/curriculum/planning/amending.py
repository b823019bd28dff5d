"""What a recipe takes over from the run that it continues, and what it may not change."""

from collections.abc import Iterator
from typing import Any, NamedTuple

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.plan import Plan
from lmprep.curriculum.recipe.checks import Draft
from lmprep.curriculum.recipe.settings import BUDGET_KEYS, Recipe
from lmprep.curriculum.recipe.tables import Table, inner_table, key_text, merged, value_text
from lmprep.storage.records import Record

# These decide what a window is and how it is shuffled, so the cursors mean nothing without them.
_FIXED_DATA = {"seq_len", "packing", "val_tail", "min_tokens", "crop", "stream_windows"}
_CAP_KEYS = ("max_epochs", "on_exhausted", "max_oversample", "sources")

START_AFRESH = "Restore it, or start a new run (--from CHECKPOINT --weights-only keeps the weights)"
USE_AMEND = "Restore it, or pass --amend to change the run from its checkpoint on"


def mixture_keys(table: Table) -> list[str]:
    """Those of a recipe's keys for phases, caps and withholding that it sets."""
    caps = [key for key in (*_CAP_KEYS, "withhold") if key in inner_table(table, "data")]
    return ["phase", *caps] if "phase" in table else caps


def inherit(table: Table, parent: Curriculum) -> Table:
    """Lay a recipe over its parent's resolved one, so that no newer default reaches a run.

    `mixture_keys` are the exception: deleting one from the file is a change like any other.
    """
    old = parent.recipe.model_dump(mode="json")
    old["optimizer"].setdefault("normalise", None)  # it is not stored when unset
    for key in parent.file_keys:
        (old if key == "phase" else old["data"]).pop(key, None)
    for name, source in parent.recipe.data.sources.items():
        if source.train_on and name in parent.plan.weighted:  # it is no cap, and cannot change
            old = merged({"data": {"sources": {name: {"train_on": source.train_on}}}}, old)
    if inner_table(table, "train").keys() & set(BUDGET_KEYS):
        old["train"] |= dict.fromkeys(BUDGET_KEYS)
    for name, kind in (("model", "family"), ("optimizer", "name")):
        was = old[name][kind].lower()
        if str(inner_table(table, name).get(kind, was)).lower() != was:
            del old[name]  # its other keys were chosen for the old kind
    if "crop" in inner_table(table, "data"):
        del old["data"]["crop"]
    return merged(old, table)


class Change(NamedTuple):
    """A key whose value differs between two recipes."""

    where: tuple[str | int, ...]
    how: str

    @property
    def table(self) -> str:
        return str(self.where[0])

    def __str__(self) -> str:
        return f"{key_text(*self.where)}: {self.how}"


def _differences(old: Any, new: Any, where: tuple[str | int, ...]) -> Iterator[Change]:
    if isinstance(old, dict) and isinstance(new, dict):
        for key in old | new:
            yield from _differences(old.get(key), new.get(key), (*where, key))
    elif where == ("phase",) and len(old) == len(new):
        for number, (before, after) in enumerate(zip(old, new, strict=True)):
            yield from _differences(before, after, (*where, number))
    elif where == ("phase",):
        yield Change(where, f"changed from {len(old)} to {len(new)} phases")
    elif old != new:
        yield Change(where, f"changed from {value_text(old)} to {value_text(new)}")


def _table_changes(name: str, old: Record, new: Record, keys: set[str] | None) -> Iterator[Change]:
    before, after = (table.model_dump(mode="json", include=keys) for table in (old, new))
    return _differences(before, after, (name,))


def recipe_changes(old: Recipe, new: Recipe) -> list[Change]:
    """Shard paths are left out."""
    before, after = (r.model_dump(mode="json", exclude={"data": {"shards"}}) for r in (old, new))
    return list(_differences(before, after, ()))


def _mixture(recipe: Recipe | Draft) -> Table:
    phases = recipe.phase if isinstance(recipe, Recipe) else recipe.phases
    assert recipe.data and recipe.train and phases
    return {
        "data": recipe.data.model_dump(include=set(_CAP_KEYS)),
        "phase": [phase.model_dump() for phase in phases],
        "train": recipe.train.model_dump(include={"batch_size", *BUDGET_KEYS}),
    }


def mixture_changes(old: Recipe, draft: Draft) -> list[str]:
    """The changes that can alter the data, and that an amendment may make."""
    return [str(change) for change in _differences(_mixture(old), _mixture(draft), ())]


def rate_faults(old: Recipe, new: Recipe) -> list[str]:
    """The changes that leave the data alone, and yet need an amendment."""
    changes = [c for c in recipe_changes(old, new) if c.table in ("optimizer", "schedule")]
    return [f"{change}. {USE_AMEND}" for change in changes]


def fixed_faults(old: Recipe, draft: Draft) -> list[str]:
    """The changes that not even an amendment may make."""
    changes = list(_differences(old.seed, draft.seed, ("seed",)))
    if draft.data:
        changes += _table_changes("data", old.data, draft.data, _FIXED_DATA)
    return [f"{change}, which a run cannot do. {START_AFRESH}" for change in changes]


def model_faults(old: Recipe, draft: Draft) -> list[str]:
    if draft.model is None:
        return []
    keys = {"family"} if draft.model.family != old.model.family else None
    changes = _table_changes("model", old.model, draft.model, keys)
    return [f"{c}, but a run keeps its model. Restore it, or start a new run" for c in changes]


def tokenizer_faults(old: Plan, vocab_size: int, tokenizer_hash: str | None) -> list[str]:
    """Refuse shards whose ids mean something else."""
    if old.fits_tokenizer(vocab_size, tokenizer_hash):
        return []
    return [
        f"data.shards: their tokenizer ({vocab_size:,} ids) is not the one that the weights were "
        f"trained with ({old.vocab_size:,} ids); shard with that tokenizer, or start a new run"
    ]


def cut(plan: Plan, step: int) -> Plan:
    """The plan as far as `step`."""
    segments = [
        segment.changed(last_step=min(segment.last_step, step))
        for segment in plan.segments
        if segment.first_step <= step
    ]
    pins = [pin.changed(since_step=min(pin.since_step, step)) for pin in plan.pins]
    amendments = [amendment for amendment in plan.amendments if amendment.step <= step]
    return plan.changed(segments=segments, pins=pins, amendments=amendments)
