"""All the stages in a row, in one folder."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from lmprep.curriculum.starter.first_recipe import init_recipe
from lmprep.errors import LmprepError
from lmprep.prep.ingest import ingest
from lmprep.progress import note
from lmprep.shards.write.shard import shard
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind
from lmprep.tokenize.training import train_tokenizer
from lmprep.train.result import TrainResult
from lmprep.units import format_count, parse_count


def run(
    inputs: StrPath | Sequence[StrPath],
    out: StrPath,
    *,
    tokenizer: StrPath | None = None,
    vocab_size: int | str | None = None,
    preset: str | None = None,
    max_tokens: int | str | None = None,
    overrides: Sequence[str] = (),
    **ingest_options: Any,
) -> TrainResult:
    """From text to a model: makes `out`/{corpus,tokenizer,shards,recipe.toml,run}.

    Without `tokenizer`, one is trained. Other options are those of `init_recipe`, `train_model`
    and `ingest`. A second call resumes, and keeps the recipe with any edits. Returns what
    `train_model` does.
    """
    if tokenizer is not None and vocab_size is not None:
        raise LmprepError("--vocab-size is for training a tokenizer; leave it or --tokenizer out")
    budget = None if max_tokens is None else parse_count(max_tokens)
    corpus, shards, recipe, run_folder = (
        Path(out, name) for name in ("corpus", "shards", "recipe.toml", "run")
    )

    sources = ingest(inputs, corpus, **ingest_options)["sources"]
    kept = sum(counts["kept"] for counts in sources.values())
    note(f"{corpus}: {kept:,} {'document' if kept == 1 else 'documents'} in {', '.join(sources)}")

    if tokenizer is None:
        tokenizer = Path(out, "tokenizer")
        # More text would give another vocabulary, which the model under way could not read.
        if folder_kind(run_folder) and folder_kind(tokenizer):
            note(f"{tokenizer}: kept, since {run_folder} was trained with it")
        else:
            trained = train_tokenizer(corpus, tokenizer, vocab_size=vocab_size)
            note(f"{tokenizer}: {trained['vocab_size']:,} pieces")

    machines = {key: ingest_options[key] for key in ("workers", "engine") if key in ingest_options}
    tokens = shard(corpus, shards, tokenizer=tokenizer, **machines)["tokens"]
    note(f"{shards}: {format_count(tokens)} tokens")

    if recipe.exists():
        note(f"{recipe}: kept as it is; delete it to have a new one sized")
    else:
        steps = init_recipe(shards, recipe, preset=preset, max_tokens=budget)["steps"]
        note(f"{recipe}: {steps:,} steps")

    from lmprep.train.training import train_model  # only now, so that a bad input fails at once

    return train_model(recipe, run_folder, overrides=overrides)
