"""All the stages in a row, in one folder."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import lmprep
from lmprep.curriculum.planning.shard_checks import expects_bos
from lmprep.curriculum.recipe.tables import Overrides, RecipeError, override_list
from lmprep.curriculum.starter.first_recipe import init_recipe, published_model
from lmprep.errors import LmprepError
from lmprep.prep.curation.filters import EditName, FilterName
from lmprep.prep.inputs.options import Named, Paths, as_list
from lmprep.progress import note
from lmprep.shards.manifest import ShardsManifest
from lmprep.shards.write.shard import shard
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind
from lmprep.tokenize.split_rules import SplitRuleName
from lmprep.tokenize.training import train_tokenizer
from lmprep.tools.rerun import (
    Stages,
    TokenizerChoice,
    check_rerun,
    check_same_model,
    check_same_stages,
    note_sizing,
)
from lmprep.train.result import TrainResult
from lmprep.units import format_count, parse_count


def run(
    inputs: Paths,
    out: StrPath,
    *,
    filter: FilterName | Sequence[FilterName] = (),
    edit: EditName | Sequence[EditName] = (),
    score: Named = (),
    bucket: Named = (),
    rules: StrPath | None = None,
    tokenizer: StrPath | None = None,
    split_rule: SplitRuleName | None = None,
    vocab_size: int | str | None = None,
    chat_template: StrPath | None = None,
    allow_lossy: bool = False,
    preset: str | None = None,
    pretrained: StrPath | None = None,
    max_tokens: int | str | None = None,
    overrides: Overrides = (),
    **ingest_options: Any,
) -> TrainResult:
    """From text to a model: makes `out`/{corpus,tokenizer,shards,recipe.toml,run}.

    Without `tokenizer`, that of the `pretrained` model is used, or else one is trained. Other
    options are those of `ingest`, `curate` (which adds `out`/curated), `shard`, `init_recipe` and
    `train_model`. A second call resumes, and keeps the recipe with any edits; one that asks for
    another run is refused. Returns what `train_model` does.
    """
    budget = None if max_tokens is None else parse_count(max_tokens)
    size = None if vocab_size is None else parse_count(vocab_size)
    choice = _checked_choice(TokenizerChoice(tokenizer, split_rule, size), pretrained)
    stages, replace = Stages.inside(out), bool(ingest_options.get("replace"))
    shards, recipe, run_folder = stages.shards, stages.recipe, stages.run
    curation = {"filter": filter, "edit": edit, "score": score, "bucket": bucket, "rules": rules}
    curation = {name: value for name, value in curation.items() if value}
    sizes: dict[str, Any] = {"preset": preset, "max_tokens": budget}
    begun = folder_kind(run_folder)
    if begun or not replace:
        check_same_model(stages, pretrained)
    if pretrained is not None:
        choice = _for_published(choice, stages, pretrained, preset)
    check_same_stages(stages, curates=bool(curation), replace=replace)
    check_rerun(stages, inputs, ingest_options, choice, **sizes)

    shared = ingest_options.keys() & {"workers", "engine", "replace", "prune"}
    options = {key: ingest_options[key] for key in shared}
    if curation:
        corpus = _curated(inputs, stages, ingest_options, curation | options)
    else:
        corpus = stages.corpus
        _note_kept(corpus, lmprep.ingest(inputs, corpus, **ingest_options)["sources"])

    tokenizer = choice.tokenizer
    if tokenizer is None and not choice.from_shards:
        tokenizer = stages.tokenizer
        # More text would give another vocabulary, which the model under way could not read.
        if begun and folder_kind(tokenizer):
            note(f"{tokenizer}: kept, since {run_folder} was trained with it")
        else:
            trained = train_tokenizer(corpus, tokenizer, vocab_size=size, replace=replace)
            note(f"{tokenizer}: {trained['vocab_size']:,} pieces")

    options |= {"split_rule": choice.split_rule, "bos": choice.bos, "allow_lossy": allow_lossy}
    made = shard(corpus, shards, tokenizer=tokenizer, chat_template=chat_template, **options)
    note(f"{shards}: {format_count(made['tokens'])} tokens")

    if recipe.exists() and not replace:
        note(f"{recipe}: kept as it is")
    else:
        steps = init_recipe(shards, recipe, force=True, pretrained=pretrained, **sizes)["steps"]
        note_sizing(recipe, **sizes)
        note(f"{recipe}: {steps:,} steps")

    try:
        return lmprep.train_model(recipe, run_folder, overrides=overrides)
    except RecipeError as error:
        if not begun:
            raise
        command = stages.amend_command(*override_list(overrides))
        raise LmprepError(f"{error}\n`lmprep run` only resumes. To amend:\n  {command}") from None


def _note_kept(corpus: Path, sources: Mapping[str, Any]) -> None:
    kept = sum(counts["kept"] for counts in sources.values())
    names = [name for source, c in sources.items() for name in (source, *c.get("moved", ()))]
    note(f"{corpus}: {kept:,} {'document' if kept == 1 else 'documents'} in {', '.join(names)}")


def _curated(
    inputs: Paths, stages: Stages, ingest_options: dict[str, Any], curation: dict[str, Any]
) -> Path:
    """Duplicates go last, or a copy could give way to one that a rule then drops."""
    from lmprep.prep.curation.expressions import Expression  # loads polars
    from lmprep.prep.curation.scorers import Scorer

    scores = {Scorer.parse(each).name for each in as_list(curation.get("score"))}
    where = as_list(ingest_options.get("where"))
    later = [sql for sql in where if scores & set(Expression.parse(sql, "--where").columns)]
    first: dict[str, Any] = ingest_options | {"where": [sql for sql in where if sql not in later]}
    curation = curation | {"where": later, "dedup": first.pop("dedup", "none")}
    _note_kept(stages.corpus, lmprep.ingest(inputs, stages.corpus, **first)["sources"])
    _note_kept(stages.curated, lmprep.curate(stages.corpus, stages.curated, **curation)["sources"])
    return stages.curated


def _checked_choice(flags: TokenizerChoice, pretrained: StrPath | None) -> TokenizerChoice:
    for flag, given in ("--tokenizer", flags.tokenizer), ("--pretrained", pretrained):
        if given is not None and flags.vocab_size is not None:
            raise LmprepError(f"--vocab-size is for training a tokenizer; leave it or {flag} out")
    if flags.split_rule is not None and flags.tokenizer is None and pretrained is None:
        raise LmprepError("--split-rule is for a --tokenizer that you bring; leave it out")
    return flags


def _for_published(
    flags: TokenizerChoice, stages: Stages, pretrained: StrPath, preset: str | None
) -> TokenizerChoice:
    """A resume takes the model's tokenizer from the shards, and so does not need the Hub."""
    if folder_kind(stages.run) and folder_kind(stages.shards):
        bos = bool(ShardsManifest.read(stages.shards).settings.get("bos"))
        if flags.tokenizer is None:
            return TokenizerChoice(None, None, None, bos, from_shards=True)
        return flags._replace(bos=bos)
    published_model(pretrained, preset)  # a wrong name is refused before any work
    bos = expects_bos(os.fspath(pretrained), Path())
    return flags._replace(tokenizer=flags.tokenizer or pretrained, bos=bos)
