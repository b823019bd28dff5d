"""From a record to a question. The prompts are those of lm-evaluation-harness."""

import ast
import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any, NamedTuple

from lmprep.prep.readers.fields import describe, quoted_names

Fields = dict[str, Any]


class BadRowError(Exception):
    """The reader adds the file and the line."""


class Question(NamedTuple):
    """Each option is a context and the text to follow it. With one option, it is to be written."""

    options: tuple[tuple[str, str], ...]
    answer: int = 0
    heading: str = ""  # goes before the solved examples


def _string(value: Any, name: str) -> str:
    if isinstance(value, bool) or not isinstance(value, str | bytes | int | float):
        raise BadRowError(f"{name!r} is {describe(value)}, not a string")
    try:
        return (value if isinstance(value, bytes) else str(value).encode()).decode()
    except UnicodeError:
        raise BadRowError(f"{name!r} is not valid UTF-8") from None


def _text(fields: Fields, name: str) -> str:
    return _string(fields[name], name)


def _nested(value: Any) -> Any:
    """A cell of a CSV file holds a list as JSON, or as Python prints it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # NumPy prints no commas, and Python would then join the strings into one.
        if not re.search(r"""['"]\s+['"]""", value):
            with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                return ast.literal_eval(value.strip())
    return value


def _texts(value: Any, name: str) -> list[str]:
    if not isinstance(value := _nested(value), list | None):
        raise BadRowError(f'{name!r} is {describe(value)}; write a list, such as ["yes", "no"]')
    if len(value or []) < 2:
        raise BadRowError(
            f"{name!r} has {'only one choice' if value else 'no choices'}; give at least two. A "
            'row whose answer is to be written out is {"context": TEXT, "answer": TEXT}'
        )
    return [_string(item, f"{name}[{number}]") for number, item in enumerate(value or [])]


def _index(fields: Fields, name: str, count: int, first: int = 0) -> int:
    value = fields[name]
    is_whole = re.fullmatch(r"([0-9]{1,9})(\.0)?", str(value).strip())
    if is_whole and 0 <= (index := int(is_whole[1]) - first) < count:
        return index
    is_hidden = value in (None, "", -1, "-1")
    raise BadRowError(
        f"{name!r} is {repr(value)[:60]}, but must be the number of a choice, {first} to "
        f"{first + count - 1}" + ". A published test split may hide its answers" * is_hidden
    )


def _choose(context: str, choices: list[str], answer: int, heading: str = "") -> Question:
    if not all(choices):
        raise BadRowError(f"choice {choices.index('')} is empty")
    return Question(tuple((context, choice) for choice in choices), answer, heading)


def _write(context: str, answer: str) -> Question:
    if not answer.strip():
        raise BadRowError("the answer is empty")
    return Question(((context, answer),))


def _ours(fields: Fields) -> Question:
    context, answer = _text(fields, "context"), fields["answer"]
    # In a table that mixes both kinds of row, one to be written out has an empty cell of choices.
    is_text = isinstance(answer, str | bytes) and not ("choices" in fields and answer.isdigit())
    if is_text and fields.get("choices") in (None, ""):
        return _write(context, _text(fields, "answer"))
    choices = _texts(fields.get("choices") or None, "choices")
    return _choose(context, choices, _index(fields, "answer", len(choices)))


def _without_markup(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def _hellaswag(fields: Fields) -> Question:
    activity, start, rest = (_text(fields, name) for name in ("activity_label", "ctx_a", "ctx_b"))
    endings = list(map(_without_markup, _texts(fields["endings"], "endings")))
    context = _without_markup(f"{activity}: {start} {rest.capitalize()}")
    return _choose(context, endings, _index(fields, "label", len(endings)))


def _arc(fields: Fields) -> Question:
    if not isinstance(choices := _nested(fields["choices"]), dict):
        raise BadRowError("'choices' must be an object with the lists 'text' and 'label'")
    texts, labels = (_texts(choices.get(name), f"choices.{name}") for name in ("text", "label"))
    if (key := _text(fields, "answerkey")) not in labels[: len(texts)]:
        raise BadRowError(f"'answerKey' is {key[:60]!r}, but the labels are {quoted_names(labels)}")
    return _choose(f"Question: {_text(fields, 'question')}\nAnswer:", texts, labels.index(key))


def _piqa(fields: Fields) -> Question:
    context = f"Question: {_text(fields, 'goal')}\nAnswer:"
    choices = [_text(fields, "sol1"), _text(fields, "sol2")]
    return _choose(context, choices, _index(fields, "label", 2))


def _mmlu(fields: Fields) -> Question:
    if len(choices := _texts(fields["choices"], "choices")) > 26:
        raise BadRowError("'choices' has more than the 26 that letters can name")
    letters = [chr(ord("A") + number) for number in range(len(choices))]
    lines = map("{}. {}".format, letters, choices)
    context = "\n".join([_text(fields, "question").strip(), *lines, "Answer:"])
    subject = _text(fields, "subject").replace("_", " ")
    heading = f"The following are multiple choice questions (with answers) about {subject}.\n\n"
    return _choose(context, letters, _index(fields, "answer", len(choices)), heading)


def _winogrande(fields: Fields) -> Question:
    before, gap, after = _text(fields, "sentence").partition("_")
    if not gap:
        raise BadRowError("'sentence' has no _ for the options to fill")
    options = ((before + _text(fields, name), after.strip()) for name in ("option1", "option2"))
    return Question(tuple(options), _index(fields, "answer", 2, first=1))


def _lambada(fields: Fields) -> Question:
    context, space, word = _text(fields, "text").rpartition(" ")
    if not space or not word.strip():
        raise BadRowError("'text' must end in a space and the word to predict")
    return _write(context, word)


def _core_choice(fields: Fields) -> Question:
    choices = _texts(fields["choices"], "choices")
    return _choose(_text(fields, "query"), choices, _index(fields, "gold", len(choices)))


def _core_schema(fields: Fields) -> Question:
    contexts = _texts(fields["context_options"], "context_options")
    options = tuple((context, _text(fields, "continuation")) for context in contexts)
    return Question(options, _index(fields, "gold", len(contexts)))


def _core_writing(fields: Fields) -> Question:
    return _write(_text(fields, "context").strip(), _text(fields, "continuation"))


# By the fields that each needs, in lower case. The first that fits is taken.
_LAYOUTS: dict[str, Callable[[Fields], Question]] = {
    "context answer": _ours,
    "activity_label ctx_a ctx_b endings label": _hellaswag,
    "question choices answerkey": _arc,
    "goal sol1 sol2 label": _piqa,
    "question subject choices answer": _mmlu,
    "sentence option1 option2 answer": _winogrande,
    "query choices gold": _core_choice,
    "context_options continuation gold": _core_schema,
    "context continuation": _core_writing,
}
_ANSWER_NAMES = {"answer", "answers", "answerkey", "label", "gold", "target", "choices"}


def _no_layout(names: Iterable[str]) -> BadRowError:
    return BadRowError(
        f"its fields are {quoted_names(names)}, but a task's row needs 'context', 'choices' and "
        "'answer' (the number of a choice, from 0), or 'context' and 'answer' (a text), or all "
        "the fields of HellaSwag, ARC, PIQA, MMLU, WinoGrande, LAMBADA or CORE"
    )


def question_of(record: Any) -> Question:
    if not isinstance(record, dict):
        raise BadRowError(f"the row is {describe(record)}, not an object")
    fields = {name.strip().lower(): value for name, value in record.items()}
    for names, layout in _LAYOUTS.items():
        if fields.keys() >= set(names.split()):
            return layout(fields)
    if "text" in fields and not fields.keys() & _ANSWER_NAMES:
        return _lambada(fields)
    raise _no_layout(record)
