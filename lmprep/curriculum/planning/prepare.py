"""From a recipe file to a plan: for a new run, a resumed one, or an amended one."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.ledger import Ledger, ledger_at
from lmprep.curriculum.accounting.run_folder import ShardPaths
from lmprep.curriculum.accounting.run_recipe import model_folder, shards_override, withheld_name
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.packings.documents import crop_limits
from lmprep.curriculum.order.packings.registry import PACKINGS
from lmprep.curriculum.order.pinning import (
    open_folders,
    pin_source,
    pinned_sequence,
    tokenizer_hash,
)
from lmprep.curriculum.order.plan import ORDER_VERSION, Amendment, Pin, Plan, Withholding
from lmprep.curriculum.planning import amending, intent
from lmprep.curriculum.planning.eval_files import eval_faults
from lmprep.curriculum.planning.segments import PlanRequest, lay_out
from lmprep.curriculum.planning.shard_checks import pretrained_faults, pretrained_warnings
from lmprep.curriculum.planning.shortage import shortage_faults
from lmprep.curriculum.planning.withholding import locate, read_origins, withholdings_with
from lmprep.curriculum.recipe.checks import Draft, checked, read_draft
from lmprep.curriculum.recipe.idle_keys import idle_key_faults
from lmprep.curriculum.recipe.settings import DataSettings, Recipe
from lmprep.curriculum.recipe.tables import (
    Overrides,
    RecipeError,
    RecipeLike,
    Table,
    apply_overrides,
    inner_table,
    merged,
    override_list,
    read_table,
    recipe_path,
)
from lmprep.curriculum.recipe.training_settings import combination_faults
from lmprep.errors import LmprepError, suggest
from lmprep.progress import warn
from lmprep.shards.reader import Shards

_TRAINING_TABLES = ("optimizer", "schedule", "guard", "checkpoint", "eval", "log")


def plan(recipe: RecipeLike, *, overrides: Overrides = (), shards: ShardPaths = ()) -> Ledger:
    """Check a recipe, and return the ledger that its run will have at the end.

    `recipe` is a TOML file, or its tables as a dict. `overrides` are "KEY=VALUE" strings, as for
    `--set`, or a dict such as {"train.steps": 100}. `shards` takes the place of `data.shards`.
    """
    curriculum = prepare(recipe, overrides, shards=shards)
    for message in curriculum.warnings:
        warn(message)
    return ledger_at(curriculum, curriculum.plan.steps)


def prepare(
    recipe: RecipeLike,
    overrides: Overrides = (),
    *,
    shards: ShardPaths = (),
    parent: Curriculum | None = None,
    at_step: int = 0,
    amend: bool = False,
) -> Curriculum:
    """Resolve and plan a recipe, or raise a `RecipeError` with all its faults.

    `parent` is the curriculum of a run with `at_step` steps done. Its values fill in whatever the
    recipe leaves out, and its plan is kept unless the recipe asks for other data. That, or another
    [optimizer] or [schedule], needs `amend`. The model, the tokenizer and whatever defines a
    window never change. Nothing is printed: see the result's `warnings`.
    """
    work = _Planning(parent, at_step, amend)
    overrides = [*override_list(overrides), *shards_override(shards)]
    return prepare_table(read_table(recipe), recipe_path(recipe), overrides, work)


@dataclass
class _Planning:
    """What a recipe follows on from, if anything, and what has been found so far."""

    parent: Curriculum | None = None
    step: int = 0
    amend: bool = False
    faults: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    homes: dict[str, Shards] = field(default_factory=dict)


def prepare_table(
    table: Table, path: Path, overrides: Overrides = (), work: _Planning | None = None
) -> Curriculum:
    """`prepare`, for the tables of a recipe that would be at `path`."""
    work = work or _Planning()
    parent, file_keys = work.parent, amending.mixture_keys(table)
    written = apply_overrides(table, overrides)
    if parent:
        table = amending.inherit(table, parent)
    recipe_folder = model_folder(path)
    draft = read_draft(table, path.parent, work.faults)
    folders, faults = open_folders(draft.folders)
    work.faults += [f"data.shards: {fault}" for fault in faults]
    if not all(folder.exists() for folder in draft.folders):
        work.faults[-1] += ". If the shards have moved, say where to with --shards PATH"
    folders = [] if faults else folders
    if draft.model and folders and not parent:
        draft = replace(draft, model=draft.model.for_new_run(folders[0].vocab_size))
    planned = _plan(draft, folders, work) if folders else None
    if planned and draft.data:
        given = draft.data.withhold if written.has("data", "withhold") or not parent else None
        planned = _withholding(planned, draft.data, path.parent / given if given else None, work)
        draft = replace(draft, data=draft.data.changed(withhold=withheld_name(planned)))
    if draft.model and draft.data and folders:
        work.faults += draft.model.faults(
            vocab_size=folders[0].vocab_size, seq_len=draft.data.seq_len
        )
    if parent:
        work.faults += amending.model_faults(parent.recipe, draft)
    recipe = _resolve(table, draft, planned, work.faults)
    if recipe:
        work.faults += idle_key_faults(recipe, written, parent.recipe if parent else None)
        work.faults += intent.weight_faults(recipe, written, parent, folders)
        work.faults += intent.packing_faults(recipe)
    if parent and recipe and not work.amend:
        work.faults += amending.rate_faults(parent.recipe, recipe)
    if recipe and planned:
        work.faults += intent.source_faults(recipe, written, planned, parent, work.homes)
        work.faults += intent.mask_faults(recipe, planned, work.homes)
    if recipe and folders and not parent:
        meant = written.has("model", "vocab_size")
        work.faults += pretrained_faults(
            recipe.model, recipe_folder, folders, recipe.data.seq_len, padding_meant=meant
        )
        work.warnings += pretrained_warnings(recipe.model, recipe_folder, folders)
    if recipe and planned:
        has_tokenizer = planned.tokenizer_hash is not None
        work.faults += eval_faults(
            recipe.eval, recipe_folder, planned.sources, has_tokenizer=has_tokenizer
        )
    if work.faults:
        raise RecipeError(path, work.faults)
    assert recipe and planned
    places = {shards: shards.folder.resolve() for shards in set(work.homes.values())}
    curriculum = Curriculum(
        recipe,
        planned,
        homes={name: places[work.homes[name]] for name in planned.sources},
        recipe_folder=recipe_folder,
        file_keys=file_keys,
        opened=list(dict.fromkeys(work.homes.values())),
    )
    curriculum.took_weights = bool(parent and parent.took_weights)
    curriculum.warnings = work.warnings + intent.doubts(curriculum, written)
    return curriculum


def _withholding(plan: Plan, data: DataSettings, file: Path | None, work: _Planning) -> Plan:
    """`plan` with the list in `file`, or else with the one that `data` has from the parent."""
    earlier = work.parent.plan.withholdings if work.parent else []
    inherited = earlier[-1].origins if earlier and data.withhold else []
    try:
        documents = locate(read_origins(file) if file else inherited, plan, work.homes)
    except LmprepError as error:
        work.faults.append(f"data.withhold: {error}")
        return plan
    new = Withholding(after_step=work.step, documents=documents)
    if file and not documents:
        work.warnings.append(f"{file} names no training document, so nothing is withheld")
    if work.parent and not work.amend and new.origins != (earlier[-1].origins if earlier else []):
        work.faults.append(
            f"data.withhold: the run withholds other documents. {amending.USE_AMEND}"
        )
    return plan.changed(withholdings=withholdings_with(earlier, new))


def _resolve(table: Table, draft: Draft, planned: Plan | None, faults: list[str]) -> Recipe | None:
    """The recipe with every value filled in; None if a part is faulty."""
    if draft.model and draft.data and draft.train:
        name = inner_table(table, "optimizer").get("name")
        defaults = draft.model.training_defaults(
            name.lower() if isinstance(name, str) else None,
            steps=planned.steps if planned else 1,
            batch_tokens=draft.train.batch_size * draft.data.seq_len,
        )
        if inner_table(table, "optimizer").get("defaults") == "torch":
            defaults["optimizer"]["betas"] = [0.9, 0.999]
        table = merged(defaults, table)
    tables = {}
    for key in _TRAINING_TABLES:
        settings: Any = Recipe.model_fields[key].annotation
        tables[key] = checked(settings, [key], table.get(key, {}), faults)
    if draft.train and tables["optimizer"] and tables["guard"]:
        faults += combination_faults(draft.train, tables["optimizer"], tables["guard"])
    if not (draft.data and draft.phases and draft.model and draft.train and all(tables.values())):
        return None
    data = draft.data.changed(shards=[str(folder.resolve()) for folder in draft.folders])
    parts = {"data": data, "phase": draft.phases, "model": draft.model, "train": draft.train}
    return Recipe.model_validate({"seed": draft.seed, **parts, **tables})


def _plan(draft: Draft, folders: list[Shards], work: _Planning) -> Plan | None:
    offered = {name: shards for shards in folders for name in shards.sources}
    known = {*offered, *(work.parent.plan.sources if work.parent else ())}
    unknown = [mention for mention in draft.mentions if mention.source not in known]
    work.faults += [f"{m.key}: unknown source; {suggest(m.source, known)}" for m in unknown]
    work.homes.update(offered)
    if work.parent:
        fixed = amending.fixed_faults(work.parent.recipe, draft) + amending.tokenizer_faults(
            work.parent.plan, folders[0].vocab_size, tokenizer_hash(folders)
        )
        if fixed:
            work.faults += fixed
            return None
    if not draft.data or (pins := _pins(draft.data, offered, work)) is None:
        return None
    if not (draft.phases and draft.train):
        return None
    blank = _blank_plan(draft.seed, draft.data, folders, pins)
    request = PlanRequest(blank, draft.data, draft.phases, draft.train, frozenset(offered))
    if any(mention.in_phase for mention in unknown):
        return None
    if work.parent:
        return _continued(request, draft, work)
    return _extended(request, work)


def _blank_plan(seed: int, data: DataSettings, folders: list[Shards], pins: list[Pin]) -> Plan:
    return Plan(
        order_version=ORDER_VERSION,
        seed=seed,
        seq_len=data.seq_len,
        packing=data.packing,
        run_length=PACKINGS[data.packing].run_length(data),
        min_tokens=data.min_tokens,
        crop_limits=crop_limits(data.crop),
        vocab_size=folders[0].vocab_size,
        tokenizer_hash=tokenizer_hash(folders),
        pins=pins,
        segments=[],
        amendments=[],
    )


def _pins(data: DataSettings, offered: dict[str, Shards], work: _Planning) -> list[Pin] | None:
    """The parent's sources, and then the others by name. None if one of them is faulty."""
    parent, pins, faults = work.parent, [], []
    old = {pin.name: pin for pin in parent.plan.pins} if parent else {}
    # A source enters the plan when a phase weights it. Until then it may change or go.
    entered = parent.plan.weighted if parent else set()
    for name in [*old, *sorted(offered.keys() - old.keys(), key=lambda name: name.encode())]:
        try:
            if parent and name in entered:
                work.homes[name] = offered.get(name) or parent.shards_of(name)
                work.warnings += _appended(work.homes[name], old[name])
                pins.append(old[name])
            elif name in offered:
                since = old[name].since_step if name in old else work.step
                pin = pin_source(offered[name], name, data, since)
                unchanged = name in old and pin == old[name].changed(trained_on={})
                pins.append(old[name] if unchanged else pin)
        except LmprepError as error:
            needed = "" if name in offered else f"this run draws on the source {name!r}, but "
            faults.append(f"data.shards: {needed}{error}")
    work.faults += faults
    return None if faults else pins


def _appended(shards: Shards, pin: Pin) -> list[str]:
    """Check a pinned source, and warn of any tokens that have been added to it."""
    pinned_sequence(shards, pin, "train")
    pinned_sequence(shards, pin, "val")
    if not (more := shards.sequence(pin.name).tokens - pin.tokens):
        return []
    return [
        f"{more:,} tokens were appended to {pin.name!r} after this run pinned it, and are ignored; "
        "to train on them, add them as a new source and pass --amend"
    ]


def _extended(request: PlanRequest, work: _Planning) -> Plan | None:
    layout = lay_out(request)
    faults = layout.faults + shortage_faults(request, layout)
    work.faults += faults
    work.warnings += layout.warnings
    return None if faults else request.done.extended(layout.segments)


def _continued(request: PlanRequest, draft: Draft, work: _Planning) -> Plan | None:
    """The parent's plan if the request comes to the same data, or else an amendment of it."""
    assert work.parent
    parent, old = work.parent, work.parent.plan
    added = [name for name in request.done.sources if name not in old.sources]
    if not work.amend:
        # Sources that turn up beside the run's own are no change to its recipe.
        in_use = {work.homes[name] for name in old.sources if name in work.homes}
        named = {mention.source for mention in draft.mentions if mention.in_phase}
        if idle := {name for name in added if work.homes[name] in in_use} - named:
            work.warnings.append(
                f"the shards have new sources, which are ignored: {', '.join(sorted(idle))}; "
                "pass --amend to train on them"
            )
            pins = [pin for pin in request.done.pins if pin.name not in idle]
            done = request.done.changed(pins=pins)
            request = replace(request, done=done, offered=request.offered - idle)
    listed = {n for n, home in parent.homes.items() if str(home) in parent.recipe.data.folders}
    changes = amending.mixture_changes(parent.recipe, draft)
    changes += [f"data.shards: added the source {n!r}" for n in sorted(request.offered - listed)]
    changes += [f"data.shards: removed the source {n!r}" for n in sorted(listed - request.offered)]

    whole = old.changed(pins=request.done.pins)
    if not changes or _same_data(request, whole):
        return old.changed(pins=[pin for pin in whole.pins if pin.name in old.sources])
    if not work.amend:
        work.faults += [f"{c}, which would alter the data. {amending.USE_AMEND}" for c in changes]
        return None
    if work.step % old.run_length:
        work.faults.append(
            f"data.stream_windows: an amendment falls on a multiple of {old.run_length} steps, and "
            f"the checkpoint is at step {work.step}; first train the unchanged recipe with "
            f"--stop-after {work.step - work.step % old.run_length + old.run_length}"
        )
        return None
    done = amending.cut(whole, work.step)
    amendments = [*done.amendments, Amendment(step=work.step, changes=changes)]
    done = done.changed(amendments=amendments if work.step else [])
    return _extended(replace(request, done=done), work)


def _same_data(request: PlanRequest, old: Plan) -> bool:
    """Whether the request, made when the plan last changed, would have given this plan."""
    done = amending.cut(old, old.amendments[-1].step if old.amendments else 0)
    layout = lay_out(replace(request, done=done))
    new = done.extended(layout.segments)
    ignored: dict[str, Any] = {"segments": {"__all__": {"requested"}}, "pins": True}
    same = new.model_dump(exclude=ignored) == old.model_dump(exclude=ignored)
    return same and not layout.short
