"""All the stages in a row, in one folder."""

from typing import Any

import lmprep
from lmprep.curriculum.recipe.tables import Overrides, RecipeError, override_list
from lmprep.curriculum.starter.first_recipe import init_recipe
from lmprep.errors import LmprepError
from lmprep.prep.inputs.options import Paths
from lmprep.progress import note
from lmprep.shards.write.shard import shard
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind
from lmprep.tokenize.training import train_tokenizer
from lmprep.tools.rerun import Stages, check_rerun, note_sizing
from lmprep.train.result import TrainResult
from lmprep.units import format_count, parse_count


def run(
    inputs: Paths,
    out: StrPath,
    *,
    tokenizer: StrPath | None = None,
    vocab_size: int | str | None = None,
    allow_lossy: bool = False,
    preset: str | None = None,
    max_tokens: int | str | None = None,
    overrides: Overrides = (),
    **ingest_options: Any,
) -> TrainResult:
    """From text to a model: makes `out`/{corpus,tokenizer,shards,recipe.toml,run}.

    Without `tokenizer`, one is trained. Other options are those of `init_recipe`, `train_model`
    and `ingest`. A second call resumes, and keeps the recipe with any edits; one that asks
    for another run is refused. Returns what `train_model` does.
    """
    if tokenizer is not None and vocab_size is not None:
        raise LmprepError("--vocab-size is for training a tokenizer; leave it or --tokenizer out")
    budget = None if max_tokens is None else parse_count(max_tokens)
    size = None if vocab_size is None else parse_count(vocab_size)
    stages, replace = Stages.inside(out), bool(ingest_options.get("replace"))
    corpus, shards, recipe, run_folder = stages.corpus, stages.shards, stages.recipe, stages.run
    sizes: dict[str, Any] = {"preset": preset, "max_tokens": budget}
    check_rerun(stages, inputs, ingest_options, tokenizer=tokenizer, vocab_size=size, **sizes)
    begun = folder_kind(run_folder)

    sources = lmprep.ingest(inputs, corpus, **ingest_options)["sources"]
    kept = sum(counts["kept"] for counts in sources.values())
    note(f"{corpus}: {kept:,} {'document' if kept == 1 else 'documents'} in {', '.join(sources)}")

    if tokenizer is None:
        tokenizer = stages.tokenizer
        # More text would give another vocabulary, which the model under way could not read.
        if begun and folder_kind(tokenizer):
            note(f"{tokenizer}: kept, since {run_folder} was trained with it")
        else:
            trained = train_tokenizer(corpus, tokenizer, vocab_size=size, replace=replace)
            note(f"{tokenizer}: {trained['vocab_size']:,} pieces")

    shared = ingest_options.keys() & {"workers", "engine", "replace", "prune"}
    options = {key: ingest_options[key] for key in shared}
    tokens = shard(corpus, shards, tokenizer=tokenizer, allow_lossy=allow_lossy, **options)[
        "tokens"
    ]
    note(f"{shards}: {format_count(tokens)} tokens")

    if recipe.exists() and not replace:
        note(f"{recipe}: kept as it is")
    else:
        steps = init_recipe(shards, recipe, force=True, **sizes)["steps"]
        note_sizing(recipe, **sizes)
        note(f"{recipe}: {steps:,} steps")

    try:
        return lmprep.train_model(recipe, run_folder, overrides=overrides)
    except RecipeError as error:
        if not begun:
            raise
        command = stages.amend_command(*override_list(overrides))
        raise LmprepError(f"{error}\n`lmprep run` only resumes. To amend:\n  {command}") from None
