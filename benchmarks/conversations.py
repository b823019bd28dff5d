"""Conversations through a published chat template, against transformers and a plain loop.

It downloads the tokenizer, whose template must be ChatML. The turns are paragraphs of the corpus,
with their white space. A turn that spells a special token stays text here and not in transformers,
so those conversations are only counted.
"""

import json
import random
import tempfile
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
from huggingface_hub import hf_hub_download
from transformers import PreTrainedTokenizerFast

import lmprep
from benchmarks.harness import argument_parser, prepared_corpus, report
from lmprep.prep.conversations import Message
from lmprep.shards.reader import Shards

SOURCES = ["manuals", "chinese"]
HEADER, END = "<|im_start|>assistant\n", "<|im_end|>"


def conversations(corpus: Path) -> Iterator[list[Message]]:
    draw = random.Random(0)
    paragraphs = [part for each in lmprep.documents(corpus) for part in each["text"].split("\n\n")]
    while True:
        roles = ["system"] * draw.randint(0, 1) + ["user", "assistant"] * draw.randint(1, 3)
        yield [Message(role=role, content=draw.choice(paragraphs)[:2000]) for role in roles]


def their_tokenizer(name: str) -> Any:
    config = json.loads(Path(hf_hub_download(name, "tokenizer_config.json")).read_text())
    file = hf_hub_download(name, "tokenizer.json")
    return PreTrainedTokenizerFast(tokenizer_file=file, chat_template=config["chat_template"])


def plain_mask(tokenizer: Any, messages: list[Message]) -> list[bool]:
    """A token is trained if one of its characters belongs to a reply or its end."""
    text, inside = tokenizer.apply_chat_template(messages, tokenize=False), set[int]()
    start = text.find(HEADER)
    while start >= 0:
        stop = text.index(END, start) + len(END)
        inside.update(range(start + len(HEADER), stop))
        start = text.find(HEADER, stop)
    offsets = tokenizer(text, add_special_tokens=False, return_offsets_mapping=True).offset_mapping
    return [not inside.isdisjoint(range(*offset)) for offset in offsets]


def compare(shards: Path, source: str, chats: list[list[Message]], tokenizer: Any) -> None:
    sequence = Shards(shards).sequence(source)
    trained, start = sequence.masks.hold(np.arange(sequence.tokens)), 0
    special = [token.content for token in tokenizer.added_tokens_decoder.values()]
    documents = lmprep.documents(shards, source=source, split="train")
    spelling = other_ids = other_masks = 0
    for document, messages in zip(documents, chats, strict=True):
        ids = list(document["ids"])
        mask, start = trained[start : start + len(ids)].tolist(), start + len(ids)
        if any(token in turn["content"] for turn in messages for token in special):
            spelling += 1
        else:
            other_ids += ids[:-1] != tokenizer.apply_chat_template(messages, return_dict=False)
            other_masks += mask != [*plain_mask(tokenizer, messages), False]
    print(f"{len(chats):,} conversations, {sequence.tokens:,} tokens, {trained.mean():.0%} trained")
    report("conversations that spell a special token", spelling)
    report("others whose ids are not transformers'", other_ids, at_most=0)
    report("others whose masks are not the plain loop's", other_masks, at_most=0)


def main() -> None:
    parser = argument_parser(__doc__)
    parser.add_argument("--tokenizer", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--conversations", type=int, default=3000)
    args = parser.parse_args()
    chats = list(islice(conversations(prepared_corpus(args, SOURCES)), args.conversations))
    with tempfile.TemporaryDirectory(dir=args.work) as folder:
        file, corpus, shards = (Path(folder, name) for name in ("a.jsonl", "corpus", "shards"))
        file.write_text("".join(json.dumps({"messages": each}) + "\n" for each in chats))
        lmprep.ingest({"chats": file}, corpus, chat="messages", val_fraction=0)
        lmprep.shard(corpus, shards, tokenizer=args.tokenizer, allow_lossy=True)
        compare(shards, "chats", chats, their_tokenizer(args.tokenizer))


if __name__ == "__main__":
    main()
