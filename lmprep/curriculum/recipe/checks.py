"""Checks a recipe table by table, so that all its faults are reported at once."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, TypeAdapter, ValidationError

from lmprep.curriculum.recipe.mirror_key import settle_mirror
from lmprep.curriculum.recipe.settings import (
    BUDGET_KEYS,
    DataSettings,
    Phase,
    Recipe,
    Seed,
    SourceSettings,
)
from lmprep.curriculum.recipe.tables import Table, inner_table, key_text, value_text
from lmprep.curriculum.recipe.training_settings import TrainSettings
from lmprep.errors import LmprepError, suggest
from lmprep.models.registry import resolve_model
from lmprep.models.settings import ModelSettings

Settings = TypeVar("Settings", bound=BaseModel)

# pydantic reports each branch of a union apart, so these keys get one plain sentence instead.
_UNIONS = {
    "shards": "a folder, or a list of folders",
    "weights": '"natural", or numbers of at least 0 by source, such as { code = 1, web = 3 }',
    "crop": '"start", "end", "random", or weights such as { start = 2, random = 1 }',
}


def _home_of(key: str) -> str | None:
    """The full name of a key that belongs in one other table."""
    tables = {name: field.annotation for name, field in Recipe.model_fields.items()}
    homes = [f"{n}.{key}" for n, kind in tables.items() if key in getattr(kind, "model_fields", ())]
    homes += ["seed, above the first table"] if key == "seed" else []
    return homes[0] if len(homes) == 1 else None


def _unknown(where: Sequence[str | int], known: Sequence[str]) -> str:
    key = str(where[-1])
    home = _home_of(key)
    advice = f"did you mean {home}?" if home else suggest(key, known)
    return f"{key_text(*where)}: unknown key; {advice}"


def _fault(settings: type[BaseModel], where: Sequence[str | int], table: Table, error: Any) -> str:
    loc = error["loc"]
    if loc and loc[0] in _UNIONS and error["type"] not in ("missing", "extra_forbidden"):
        key, given = key_text(*where, loc[0]), value_text(table[loc[0]])
        return f"{key}: should be {_UNIONS[loc[0]]} (got {given})"
    if error["type"] == "extra_forbidden":
        known = (SourceSettings if len(loc) > 1 else settings).model_fields
        return _unknown((*where, *loc), list(known))
    if loc[:1] == ("betas",) and error["type"] in ("missing", "too_long", "tuple_type"):
        given = value_text(table["betas"])
        return (
            f"{key_text(*where, 'betas')}: should be two numbers, as in [0.9, 0.95] (got {given})"
        )
    if error["type"] == "missing":
        return f"{key_text(*where, *loc)}: this key is required"
    message = error["msg"].removeprefix("Value error, ").removeprefix("Input ")
    if error["type"] in ("model_type", "dict_type"):
        message = "should be a table"
    elif error["type"] == "list_type":
        message = "should be a list, in square brackets"
    elif error["type"] == "int_type" and isinstance(error["input"], float):
        return f"{key_text(*where, *loc)}: should be a whole number (got {error['input']!r})"
    return f"{key_text(*where, *loc)}: {message} (got {value_text(error['input'])})"


def checked(
    settings: type[Settings],
    where: Sequence[str | int],
    table: Any,
    faults: list[str],
    vital: Collection[str] = (),
) -> Settings | None:
    """The table without its faulty keys, so that checking can go on; None if one is `vital`."""
    if not isinstance(table, dict):
        faults.append(f"{key_text(*where)}: should be a table (got {value_text(table)})")
        return None
    try:
        return settings.model_validate(table)
    except ValidationError as error:
        faults += dict.fromkeys(_fault(settings, where, table, e) for e in error.errors())
        bad = {fault["loc"][0] for fault in error.errors() if fault["loc"]}
    if not bad or bad & set(vital):
        return None
    return settings.model_validate({key: table[key] for key in table.keys() - bad})


class Mention(NamedTuple):
    """A key of a recipe that names a source."""

    key: str
    source: str
    in_phase: bool


@dataclass(frozen=True)
class Draft:
    """The parts of a recipe that the plan follows from. None stands for a faulty part."""

    seed: int
    data: DataSettings | None
    phases: list[Phase] | None
    train: TrainSettings | None
    model: ModelSettings | None
    folders: list[Path]  # of shards
    mentions: list[Mention]


def read_draft(table: Table, folder: Path, faults: list[str]) -> Draft:
    """Check as much as needs no shards. `folder` is the recipe's.

    In `table`, `checkpoint.mirror` takes the form in which it is stored.
    """
    settle_mirror(table, folder, faults)
    known = list(Recipe.model_fields)
    faults += [_unknown([key], known) for key in table if key not in known]
    try:
        seed = TypeAdapter(Seed).validate_python(table.get("seed", 0))
    except ValidationError:
        seed = 0
        faults.append(f"seed: should be a whole number from 0 (got {value_text(table['seed'])})")
    return Draft(
        seed,
        _read_data(table.get("data", {}), faults),
        _read_phases(table.get("phase", [{}]), faults),
        _read_train(table.get("train", {}), faults),
        _read_model(table.get("model", {}), folder, faults),
        _folders(table, folder),
        _mentions(table),
    )


def _folders(table: Table, folder: Path) -> list[Path]:
    shards = inner_table(table, "data").get("shards")
    names = shards if isinstance(shards, list) else [shards]
    return [folder / name for name in names if isinstance(name, str)]


def _mentions(table: Table) -> list[Mention]:
    caps = inner_table(table, "data", "sources")
    mentions = [Mention(key_text("data", "sources", name), name, False) for name in caps]
    phases = table.get("phase")
    for number, phase in enumerate(phases if isinstance(phases, list) else []):
        weights = inner_table(phase, "weights")
        mentions += [Mention(key_text("phase", number, "weights", n), n, True) for n in weights]
    return mentions


def _read_data(table: Any, faults: list[str]) -> DataSettings | None:
    vital = DataSettings.model_fields.keys() - {"warn_epochs"}
    return checked(DataSettings, ["data"], table, faults, vital)


def _read_phases(tables: Any, faults: list[str]) -> list[Phase] | None:
    if not isinstance(tables, list) or not tables:
        faults.append("phase: write each phase under a header of its own, [[phase]]")
        return None
    phases, start = [], 0.0
    for number, table in enumerate(tables):
        if phase := checked(Phase, ["phase", number], table, faults, vital=("until", "weights")):
            found = _phase_faults(phase, start, last=number == len(tables) - 1)
            faults += [f"phase[{number}].{fault}" for fault in found]
            start = phase.until or start
            if not found:
                phases.append(phase.changed(name=phase.name or f"phase-{number + 1}"))
    return phases if len(phases) == len(tables) else None


def _phase_faults(phase: Phase, start: float, *, last: bool) -> list[str]:
    faults = []
    if last and phase.until not in (None, 1):
        faults.append("until: the last phase runs to the end; remove this key, or add a phase")
    elif not last and phase.until is None:
        faults.append("until: every phase but the last needs the fraction at which it ends")
    elif not last and phase.until is not None and not start < phase.until < 1:
        faults.append(
            f"until: should be above {start:g} and below 1, or a phase is empty (got "
            f"{phase.until:g}); it is the fraction of the whole run at which this phase ends"
        )
    if isinstance(phase.weights, dict) and not any(phase.weights.values()):
        faults.append("weights: at least one source needs a weight above 0")
    return faults


def _read_train(table: Any, faults: list[str]) -> TrainSettings | None:
    train = checked(TrainSettings, ["train"], table, faults, vital=("batch_size", *BUDGET_KEYS))
    if not isinstance(table, dict):
        return None
    budgets = [f"train.{key}" for key in BUDGET_KEYS if table.get(key) is not None]
    if not budgets:
        faults.append("train: set one budget: train.tokens, train.steps or train.epochs")
    elif len(budgets) > 1:
        faults.append(f"{' and '.join(budgets)}: keep only one budget")
    return train if len(budgets) == 1 else None


def _read_model(table: Any, folder: Path, faults: list[str]) -> ModelSettings | None:
    if not isinstance(table, dict):
        faults.append(f"model: should be a table (got {value_text(table)})")
        return None
    try:
        return resolve_model(table, folder)
    except LmprepError as error:
        faults += str(error).splitlines()
        return None
