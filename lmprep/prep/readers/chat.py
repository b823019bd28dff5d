"""The field of a record that holds a conversation: `role`/`content` or `from`/`value` turns."""

import json
from typing import Any

import pyarrow as pa

from lmprep.prep.conversations import (
    ROLES,
    TURNS_COLUMN,
    TURNS_TYPE,
    Conversation,
    Message,
    joined,
    split_turns,
)
from lmprep.prep.corpus import ReadSettings
from lmprep.prep.readers.base import RawBatch
from lmprep.prep.readers.fields import Fault, TextFields, Value, describe, value_at

USUAL_FIELDS = ("messages", "conversations", "conversation")
_ROLE_NAMES = {role: role for role in ROLES} | {
    "human": "user",
    "gpt": "assistant",
    "chatgpt": "assistant",
    "model": "assistant",
    "bot": "assistant",
}


class ChatField(TextFields):
    def may_hide_records(self, record: dict[str, Any]) -> bool:
        return value_at(record, self.paths[0]) is None and super().may_hide_records(record)

    def text_of(self, record: dict[str, Any]) -> Value:
        if (value := value_at(record, self.paths[0])) is None:
            return super().text_of(record)  # which tells a null from a missing field
        return _conversation(value)


def record_fields(settings: ReadSettings) -> TextFields:
    return (ChatField if settings.chat else TextFields)(settings.text_fields)


def with_turns(batch: RawBatch, strip: bool) -> RawBatch:
    """Each conversation as its text, and a column of turns. Readers leave a string as it is."""
    values = batch.values.to_pylist() if isinstance(batch.values, pa.Array) else batch.values
    texts: list[Value] = []
    turns = []
    for row, value in enumerate(values, batch.first_row):
        if isinstance(value, str | bytes):
            value = _conversation(value)
            value = value.at(f"row {row}") if isinstance(value, Fault) else value
        if strip and isinstance(value, Conversation):
            value = _stripped(value)
        texts.append(value.text if isinstance(value, Conversation) else value)
        turns.append(value.turns if isinstance(value, Conversation) else None)
    columns = {**batch.columns, TURNS_COLUMN: pa.array(turns, TURNS_TYPE)}
    return batch._replace(values=texts, columns=columns)


def _stripped(conversation: Conversation) -> Conversation:
    turns = split_turns(*conversation)
    return joined([Message(role=turn["role"], content=turn["content"].strip()) for turn in turns])


def _conversation(value: Any) -> Conversation | Fault | None:
    """`value` is a list of turns, or its JSON, as in a cell of a CSV file."""
    if isinstance(value, str | bytes):
        try:
            value = json.loads(value) if value.strip() else None
        except (ValueError, RecursionError):
            return Fault("wrong_type", "--chat needs a list of turns, and this is plain text")
    if value is None:
        return None
    if not isinstance(value, list):
        return Fault("wrong_type", f"--chat needs a list of turns, and this is {describe(value)}")
    messages = []
    for number, turn in enumerate(value, 1):
        if isinstance(message := _message(turn), Fault):
            return Fault(message.reason, f"turn {number} {message.detail}")
        messages.append(message)
    if not any(message["role"] == "assistant" for message in messages):
        return Fault("no_assistant_turn", "the conversation has no turn of the assistant")
    return joined(messages)


def _message(turn: Any) -> Message | Fault:
    if not isinstance(turn, dict):
        return Fault("wrong_type", f"is {describe(turn)}, not an object with a role and content")
    keys = ("role", "content") if turn.get("role") is not None else ("from", "value")
    role, content = (_plain(turn.get(key)) for key in keys)
    if not isinstance(role, str):
        return Fault("wrong_type", "has no `role` or `from` that is a string")
    if not (known := _ROLE_NAMES.get(role.strip().lower())):
        names = ", ".join(_ROLE_NAMES)
        return Fault("unknown_role", f"has the unknown role {role[:60]!r} (known: {names})")
    if turn.get("tool_calls") or turn.get("function_call"):
        return Fault("wrong_type", "has tool calls, which would be lost; write them into its text")
    if turn.get("weight") == 0 and known == "assistant":
        return Fault("wrong_type", "has a weight of 0, but every assistant's turn is trained on")
    if not isinstance(content, str):
        return Fault("wrong_type", f"has no text: its `{keys[1]}` is {describe(content)}")
    return Message(role=known, content=content)


def _plain(value: Any) -> Any:
    """A string for bytes, and for a list of parts that are all like {"text": "..."}."""
    if isinstance(value, list):
        parts = [part.get("text") if isinstance(part, dict) else None for part in value]
        if all(isinstance(part, str | bytes) for part in parts):
            return "".join(map(_plain, parts))
    return value.decode() if isinstance(value, bytes) else value
