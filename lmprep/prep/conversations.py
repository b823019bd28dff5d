"""How a corpus stores a conversation.

Its `text` is the contents of its turns, with a line end between them, so deduplication and the
held-out rule treat it like any document. A further column has each turn's role and length.
"""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

import pyarrow as pa

ROLES = ("system", "user", "assistant", "tool")
TURNS_COLUMN = "chat_turns"
TURNS_TYPE = pa.list_(pa.struct([("role", pa.string()), ("chars", pa.int64())]))


class Message(TypedDict):
    role: str
    content: str


class StoredTurn(TypedDict):
    role: str
    chars: int


class Conversation(NamedTuple):
    text: str
    turns: list[StoredTurn]


def joined(messages: Sequence[Message]) -> Conversation:
    turns = [StoredTurn(role=each["role"], chars=len(each["content"])) for each in messages]
    return Conversation("\n".join(each["content"] for each in messages), turns)


def split_turns(text: str, turns: Sequence[StoredTurn]) -> list[Message]:
    """The inverse of `joined`. Raises ValueError if the text is not as long as its turns."""
    messages, start = [], 0
    for turn in turns:
        messages.append(Message(role=turn["role"], content=text[start : start + turn["chars"]]))
        start += turn["chars"] + 1
    if start != len(text) + 1:
        raise ValueError("its text was changed without its turns")
    return messages
