"""What `shard` does for conversations: choose the chat template, and render each with it."""

import json
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa

from lmprep.errors import LmprepError
from lmprep.prep.conversations import TURNS_COLUMN, split_turns
from lmprep.prep.corpus import CorpusManifest
from lmprep.shards.manifest import ShardsManifest
from lmprep.storage.files import StrPath
from lmprep.tokenize.chat.template import ChatTemplate, ChatTemplateError, Rendered
from lmprep.tokenize.info import TokenizerInfo


def chat_sources(corpus: CorpusManifest, format: str, template: StrPath | None) -> frozenset[str]:
    """The sources that have conversations. Flags that do not suit them are refused."""
    sources = frozenset(p.source for p in corpus.parts if corpus.sources[p.source].settings.chat)
    if sources and format == "pt":
        raise LmprepError(
            f"{min(sources)!r} holds conversations, and --format pt has no place for their masks; "
            "use --format bin"
        )
    if template is not None and not sources:
        raise LmprepError(
            "--chat-template is for conversations, and the corpus has none; leave it out, or "
            "ingest with --chat FIELD"
        )
    return sources


def chat_settings(
    given: TokenizerInfo, file: StrPath | None, earlier: ShardsManifest | None
) -> TokenizerInfo:
    """`given` with the template of `file`, else of the `earlier` conversations, else its own."""
    if earlier and earlier.chat_template and earlier.tokenizer:
        given = given.changed(config=earlier.tokenizer.config)
    config = given.config if file is None else given.config | {"chat_template": _read(Path(file))}
    if not (info := given.changed(config=config)).chat_template:
        raise LmprepError(
            "the corpus has conversations, and the tokenizer has no chat template; pass "
            "--chat-template FILE, or --tokenizer with a chat model's, such as the base model's "
            "Instruct twin, or one from `lmprep tokenize`"
        )
    return info


def _read(path: Path) -> object:
    try:
        text = path.read_text("utf-8-sig")
        template = json.loads(text)["chat_template"] if path.suffix.lower() == ".json" else text
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise LmprepError(
            f"--chat-template: cannot read {path} ({type(error).__name__}: {error}); name a Jinja "
            "file in UTF-8, or a .json file with a `chat_template`"
        ) from None
    if not template:
        raise LmprepError(f"--chat-template: {path} holds no template; save it again")
    return template


def rendered(template: ChatTemplate, batch: pa.RecordBatch) -> Iterator[Rendered]:
    for row in batch.select(["text", TURNS_COLUMN, "file", "row"]).to_pylist():
        try:
            yield template.render(split_turns(row["text"], row[TURNS_COLUMN]))
        except ChatTemplateError as error:
            raise LmprepError(
                f"the chat template fails on row {row['row']} of {row['file']}: {error}. Pass "
                "another with --chat-template FILE, or ingest without that conversation"
            ) from None
        except ValueError as error:
            raise LmprepError(
                f"row {row['row']} of {row['file']} is no longer a conversation, as {error}; "
                "ingest it again"
            ) from None
