"""A second `lmprep run` in one folder resumes it. Whatever asks for more is refused here, first."""

import json
import os
import shlex
import tempfile
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lmprep.curriculum.recipe.settings import BUDGET_KEYS
from lmprep.curriculum.recipe.tables import inner_table, read_table
from lmprep.curriculum.starter.first_recipe import init_recipe, name_in_recipe
from lmprep.errors import LmprepError, listed
from lmprep.prep.corpus import CorpusManifest
from lmprep.prep.inputs.options import Paths, as_list
from lmprep.prep.inputs.sources import find_inputs
from lmprep.shards.manifest import ShardsManifest
from lmprep.storage.files import StrPath, write_atomic
from lmprep.storage.manifests import folder_kind
from lmprep.storage.remote import redact
from lmprep.tokenize.loading import load_tokenizer, with_stored_separator
from lmprep.tokenize.manifest import TokenizerManifest
from lmprep.tokenize.split_rules import SplitRuleName

_SIZED_FOR = "# `lmprep run` sized this recipe for "  # and then its flags, as JSON


@dataclass(frozen=True)
class Stages:
    """The paths in the folder of `lmprep run`."""

    corpus: Path
    curated: Path  # only with the flags of `curate`
    tokenizer: Path
    shards: Path
    recipe: Path
    run: Path

    @classmethod
    def inside(cls, out: StrPath) -> "Stages":
        names = "corpus", "curated", "tokenizer", "shards", "recipe.toml", "run"
        return cls(*(Path(out, name) for name in names))

    def amend_command(self, *overrides: str) -> str:
        sets = [word for override in overrides for word in ("--set", redact(override))]
        return _command("train", self.recipe, "-o", self.run, "--amend", *sets)


class TokenizerChoice(NamedTuple):
    """The flags that choose a tokenizer. Without `tokenizer`, it is the one that `run` trains."""

    tokenizer: StrPath | None
    split_rule: SplitRuleName | None
    vocab_size: int | None
    bos: bool = False
    from_shards: bool = False  # the one that the shards carry is kept


def _command(*words: object) -> str:
    return f"lmprep {shlex.join(map(str, words))}"


def note_sizing(recipe: Path, preset: str | None, max_tokens: int | None) -> None:
    """In the recipe itself, since its keys may be edited and then no longer tell."""
    flags = json.dumps({"preset": preset, "max_tokens": max_tokens})
    write_atomic(recipe, f"{_SIZED_FOR}{flags}\n".encode() + recipe.read_bytes())


def _sized_otherwise(stages: Stages, preset: str | None, max_tokens: int | None) -> list[str]:
    """Those of the two flags that are given, and that the recipe was not made with."""
    given = {"preset": preset, "max_tokens": max_tokens}
    given = {key: value for key, value in given.items() if value is not None}
    if not (given and stages.recipe.exists()):
        return []
    table, lines = read_table(stages.recipe), stages.recipe.read_text("utf-8-sig").splitlines()
    noted = [line.removeprefix(_SIZED_FOR) for line in lines if line.startswith(_SIZED_FOR)]
    for flags in noted:
        with suppress(ValueError):
            return [key for key, value in given.items() if json.loads(flags).get(key) != value]
    with tempfile.TemporaryDirectory() as scratch:  # no note, so see what the flags would give
        sized = init_recipe(stages.shards, Path(scratch, "r"), preset=preset, max_tokens=max_tokens)
        wanted = read_table(sized["recipe"])
    keys = [("model", "family"), ("model", "preset"), *(("train", key) for key in BUDGET_KEYS)]
    same = all(inner_table(table, name).get(key) == wanted[name].get(key) for name, key in keys)
    return [] if same else list(given)


def check_same_model(stages: Stages, pretrained: StrPath | None) -> None:
    if pretrained is None or not stages.recipe.exists():
        return
    stored = inner_table(read_table(stages.recipe), "model").get("pretrained")
    moved = os.path.relpath(Path(pretrained).resolve(), stages.recipe.parent.resolve())
    if stored not in (name_in_recipe(pretrained, stages.recipe), moved):
        raise LmprepError(
            f"{stages.recipe} was not made with --pretrained {pretrained}; give the earlier flags "
            "to resume, or name a new folder with -o"
        )


def check_same_stages(stages: Stages, *, curates: bool, replace: bool) -> None:
    """`curate` itself refuses other flags than its output was made with."""
    out, flags = stages.recipe.parent, "--filter, --edit, --score, --bucket and --rules"
    if folder_kind(stages.curated) and not curates:
        raise LmprepError(
            f"{out} was made with some of {flags}; give the earlier ones to resume, or name a new "
            "folder with -o"
        )
    if curates and not (replace or folder_kind(stages.curated)) and folder_kind(stages.shards):
        raise LmprepError(
            f"{out} was made without {flags}; leave them out to resume, or name a new "
            "folder with -o"
        )


def _has_other_tokenizer(stages: Stages, choice: TokenizerChoice) -> bool:
    if choice.from_shards:
        return False
    stored = ShardsManifest.read(stages.shards).tokenizer
    if choice.tokenizer is not None:
        given = load_tokenizer(choice.tokenizer, split_rule=choice.split_rule)
        info = with_stored_separator(given, stored).info
    elif folder_kind(stages.tokenizer):
        trained = TokenizerManifest.read(stages.tokenizer)
        info = trained.tokenizer
        if choice.vocab_size not in (None, trained.settings.vocab_size, info.vocab_size):
            return True
    else:
        return True
    return stored is None or stored.hash != info.hash


def _new_inputs(corpus: Path, inputs: Paths, options: Mapping[str, Any]) -> list[str]:
    """The files that `ingest` would add, or that have another size. None is opened."""
    manifest = CorpusManifest.read(corpus)
    val, exclude, ignore = (as_list(options.get(key)) for key in ("val", "exclude", "ignore"))
    found = find_inputs(
        as_list(inputs),
        val,
        exclude,
        corpus.absolute(),
        options.get("format"),
        ignore=ignore,
        stored=manifest.groups,
    )
    stored = {(each.file, each.size) for group in manifest.groups for each in group.inputs}
    full = {group.source for group in manifest.groups if group.cut_at is not None}  # --max-bytes
    files = [file for name in found.files.keys() - full for file in found.files[name].values()]
    return sorted(file.label for file in files if (file.label, file.location.size) not in stored)


def check_rerun(
    stages: Stages,
    inputs: Paths,
    ingest_options: Mapping[str, Any],
    choice: TokenizerChoice,
    *,
    preset: str | None,
    max_tokens: int | None,
) -> None:
    """Once there is a recipe, other flags or files would be passed over; so say what to run."""
    out, begun = stages.recipe.parent, bool(folder_kind(stages.run))
    afresh = "name a new folder with -o" if begun else "pass --replace"
    for flag in ("replace", "prune"):
        if begun and ingest_options.get(flag):
            raise LmprepError(f"--{flag} would change what {stages.run} trains on; {afresh}")
    if ingest_options.get("replace"):
        return
    sharded = folder_kind(stages.corpus) and folder_kind(stages.shards)
    if not (sharded and (begun or stages.recipe.exists())):
        return
    if _has_other_tokenizer(stages, choice):
        raise LmprepError(
            f"{out} was made with another --tokenizer or --vocab-size, or with --pretrained; "
            f"give the earlier one to resume, or {afresh}"
        )
    if other := _sized_otherwise(stages, preset, max_tokens):
        names = " and ".join(f"--{key.replace('_', '-')}" for key in other)
        fix = f"Leave that out to resume, or {afresh}"
        if begun and "preset" not in other:
            fix += (
                f". To change the budget:\n  {stages.amend_command(f'train.tokens={max_tokens}')}"
            )
        raise LmprepError(f"{stages.recipe} was not sized for this {names}. {fix}")
    if new := _new_inputs(stages.corpus, inputs, ingest_options):
        fix = f"To start again with them, {afresh}"
        if begun:
            named = ["--tokenizer", choice.tokenizer or stages.tokenizer] * (not choice.from_shards)
            flags = named + ["--bos"] * choice.bos
            curated = [stages.curated] if folder_kind(stages.curated) else []
            commands = [
                _command("ingest", "NEW_SOURCE=PATH", "-o", stages.corpus),
                *(_command("curate", stages.corpus, "-o", c, "EARLIER_FLAGS") for c in curated),
                _command("shard", *(curated or [stages.corpus]), *flags, "-o", stages.shards),
                stages.amend_command("train.tokens=N"),
            ]
            fix += f". To train on, add them as a new source:{listed(commands)}"
        raise LmprepError(f"{out} was made without these inputs:{listed(new)}\n{fix}")
