"""`RUN/recipe.toml`: the resolved recipe, as a file that `plan` and `train` accept."""

import json
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any

from lmprep.curriculum.accounting.run_folder import RunManifest, ShardPaths, shard_folders
from lmprep.curriculum.accounting.search_folder import SearchManifest
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.order.plan import Plan
from lmprep.curriculum.recipe.idle_keys import idle_keys
from lmprep.curriculum.recipe.tables import Table, key_text, merged, value_text
from lmprep.errors import LmprepError
from lmprep.progress import note
from lmprep.storage.files import hash_json, write_atomic
from lmprep.storage.manifests import FileRecord, write_blocks

RECIPE_NAME = "recipe.toml"
BESIDE_USERS_NAME = "recipe-resolved.toml"  # where the user keeps a recipe.toml in the run folder


def shards_override(shards: ShardPaths) -> list[str]:
    """What `--shards` comes to for a command that takes a recipe."""
    folders = [str(folder) for folder in shard_folders(shards)]
    return [f"data.shards={value_text(folders)}"] if folders else []


def model_folder(recipe: Path) -> Path:
    """Where a user's model or pretrained weights are looked for: beside the recipe.

    A run's own recipe stands for the one that the run began with, and that of `mix` for the one
    that was searched. Reading a run's curriculum makes a user's model importable from there.
    """
    with suppress(LmprepError):
        run = RunManifest.read(recipe.parent)
        if run.recipe_file and run.recipe_file.path == recipe.name:
            return Curriculum.from_stored(run.curriculum, recipe.parent).recipe_folder
    with suppress(LmprepError):
        search = SearchManifest.read(recipe.parent)
        if search.recipe_file.path == recipe.name:
            return (recipe.parent / search.recipe_folder).resolve()
    return recipe.parent.resolve()


def _lines(header: str, table: Table) -> list[str]:
    def text(value: Any) -> str:
        return repr(value) if isinstance(value, float) else value_text(value)

    values = [f"{key_text(key)} = {text(v)}" for key, v in table.items() if v is not None]
    return ["", header, *values]


def _unset_keys(curriculum: Curriculum, tables: Table) -> list[str]:
    """Those without a value that would get one from the model's family if they were left out."""
    recipe, model = curriculum.recipe, curriculum.recipe.model
    defaults = recipe.training_defaults(curriculum.plan.steps)
    defaults = merged(defaults, {"model": getattr(model, "PRESETS", {}).get(model.preset, {})})
    return [
        key_text(name, key)
        for name, table in defaults.items()
        for key, default in table.items()
        if default is not None and tables[name].get(key) is None
    ]


def recipe_text(curriculum: Curriculum, run: Path, *, whole_history: bool) -> str:
    tables = curriculum.to_stored(run)["recipe"]
    lines = ["# Every setting of this run. lmprep writes this file at each start and resume."]
    if not whole_history:
        lines.append("# The run was amended, or began from a checkpoint: see events.jsonl.")
        lines.append("# So this file continues it, but in a new folder makes another run.")
    unset = _unset_keys(curriculum, tables)
    for name, key in idle_keys(curriculum.recipe):
        tables[name].pop(key, None)
    lines.append(f"seed = {tables.pop('seed')}")
    if unset:
        lines.append(f"unset = {value_text(unset)}")
    for name, table in tables.items():
        if isinstance(table, list):
            lines += [line for item in table for line in _lines(f"[[{name}]]", item)]
        else:
            lines += _lines(f"[{name}]", table)
    return "\n".join(lines) + "\n"


def _withheld_lines(plan: Plan) -> str:
    origins = plan.withholdings[-1].origins if plan.withholdings else []
    return "".join(json.dumps({"file": file, "row": row}) + "\n" for file, row in origins)


def withheld_name(plan: Plan) -> str | None:
    """`data.withhold` once resolved: the run's own copy of its list, named for its content."""
    lines = _withheld_lines(plan)
    return f"withheld-{hash_json(lines)[:12]}.jsonl" if lines else None


def write_withheld(run: Path, plan: Plan) -> FileRecord | None:
    if (name := withheld_name(plan)) is None:
        return None
    return write_blocks(run, name, [_withheld_lines(plan).encode()])


def write_recipe(run: Path, text: str, earlier: FileRecord | None) -> FileRecord:
    """`earlier` is what lmprep wrote last time. Whatever the user has written is kept."""

    def is_free(path: Path) -> bool:
        return not path.exists() or path.read_bytes() == text.encode()

    if earlier:
        path = run / earlier.path
    else:
        path = run / (RECIPE_NAME if is_free(run / RECIPE_NAME) else BESIDE_USERS_NAME)
    if not is_free(path) and (earlier is None or earlier.fault(run)):
        names = (run / f"recipe-edited-{number}.toml" for number in count(1))
        write_atomic(copy := next(name for name in names if not name.exists()), path.read_bytes())
        note(f"{path} was edited, and is written anew; the edited file is now {copy}")
    write_atomic(path, text)
    return FileRecord.of(run, path.name)
