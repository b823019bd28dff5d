"""Renders a conversation as transformers does, and finds the assistant's turns in the result.

The marks below are lone surrogates, which no stored text can hold.
"""

import json
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple, NoReturn

from jinja2 import Template, TemplateError, TemplateSyntaxError, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from lmprep.errors import LmprepError
from lmprep.prep.conversations import Message
from lmprep.tokenize.spelling import any_of

ESCAPE = "\ud800"  # breaks up a special token that a turn's content spells
_GENERATED = "\ud801"  # on each side of a {% generation %} block
_SLOT = "\ud802"  # on each side of a turn's number, in place of its content


class ChatTemplateError(LmprepError):
    """The template cannot render a conversation. The caller knows which one, and the fix."""


class Rendered(NamedTuple):
    text: str
    trained: list[tuple[int, int]]  # ranges of `text`; one that runs past it takes the separator


class _Slot(NamedTuple):
    """Where the template puts a turn's content."""

    turn: int
    header: str  # the template's text since the slot before
    lead: str  # what it writes between its generation prompt and the content


class _GenerationTag(Extension):
    tags = {"generation"}

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return nodes.CallBlock(self.call_method("_marked"), [], [], body).set_lineno(line)

    def _marked(self, caller: Callable[[], str]) -> str:
        return f"{_GENERATED}{caller()}{_GENERATED}"


def _raise_exception(message: str) -> NoReturn:
    raise TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _compile(source: str) -> Template:
    """There is no `strftime_now`: the date would make the same command give other shards."""
    sandbox = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    sandbox.filters["tojson"] = _to_json
    try:
        return sandbox.from_string(source, {"raise_exception": _raise_exception})
    except TemplateSyntaxError as error:
        raise LmprepError(
            f"the chat template is not valid Jinja, at line {error.lineno}: {error.message}. "
            "Correct it, and pass it with --chat-template FILE"
        ) from None


class ChatTemplate:
    """`special` are the tokenizer's special tokens, and `names` variables such as `eos_token`."""

    def __init__(self, source: str, special: Collection[str], names: Mapping[str, str]) -> None:
        self._template = _compile(source)
        self._names = {"tools": None, "documents": None, **names}
        self.special = re.compile(any_of(special))
        self._next_special = re.compile(rf"\s*{self.special.pattern}")
        self._layout = lru_cache(maxsize=1024)(self._layout_of)

    def prompt(self, messages: Sequence[Message]) -> str:
        """The text after which the assistant replies."""
        return self._fill(self._escaped(messages), prompt=True).replace(_GENERATED, "")

    def render(self, messages: Sequence[Message]) -> Rendered:
        messages = self._escaped(messages)
        text = self._fill(messages)
        rendered = self._marked_turns(text) if _GENERATED in text else self._turns(text, messages)
        if not rendered.trained:
            raise ChatTemplateError("it leaves out the `content` of the assistant's turns")
        return rendered

    @cached_property
    def end_of_turn(self) -> str:
        """What follows a reply, up to the first special token. It may be empty."""
        after = self._layout(("user", "assistant"))[1]
        token = self.special.search(after)
        return after[: token.end()] if token else after.rstrip()

    def _escaped(self, messages: Sequence[Message]) -> list[Message]:
        def escape(token: re.Match[str]) -> str:
            return ESCAPE.join(token[0]) + ESCAPE

        return [
            Message(role=each["role"], content=self.special.sub(escape, each["content"]))
            for each in messages
        ]

    def _fill(self, messages: Sequence[Message], *, prompt: bool = False) -> str:
        try:
            return self._template.render(
                self._names, messages=messages, add_generation_prompt=prompt
            )
        except Exception as error:  # a template is a program, and can fail in any way
            raise ChatTemplateError(f"{type(error).__name__}: {error}") from None

    @cached_property
    def _generation_prompt(self) -> str:
        question = [Message(role="user", content="?")]
        before, after = (self._fill(question, prompt=prompt) for prompt in (False, True))
        return after.removeprefix(before) if after.startswith(before) else ""

    def _layout_of(self, roles: tuple[str, ...]) -> tuple[list[_Slot], str]:
        """The slots of a conversation with these roles, and the text after the last."""
        blank = [Message(role=role, content=f"{_SLOT}{n}{_SLOT}") for n, role in enumerate(roles)]
        *parts, ending = self._fill(blank).replace(_GENERATED, "").split(_SLOT)
        if len(parts) % 2 or not all(map(str.isdecimal, parts[1::2])):
            raise self._lost()
        slots, prompt = [], self._generation_prompt
        for header, turn in zip(parts[::2], map(int, parts[1::2]), strict=True):
            is_reply = roles[turn] == "assistant" and prompt in header
            cut = header.rindex(prompt) + len(prompt) if is_reply else len(header)
            slots.append(_Slot(turn, header[:cut], header[cut:]))
        return slots, ending

    def _turns(self, text: str, messages: Sequence[Message]) -> Rendered:
        """Follow the template's own text from slot to slot."""
        slots, ending = self._layout(tuple(each["role"] for each in messages))
        headers, trained, position = [*(slot.header for slot in slots), ending], [], 0
        for slot, following in zip(slots, headers[1:], strict=True):
            if not text.startswith(slot.header, position):
                raise self._lost()
            start, message = position + len(slot.header), messages[slot.turn]
            position = self._content_end(text, start, slot.lead, message["content"], following)
            if message["role"] == "assistant":
                trained.append((start, self._turn_end(text, position)))
        if text[position:] != ending:
            raise self._lost()
        return Rendered(text, trained)

    def _content_end(self, text: str, start: int, lead: str, content: str, following: str) -> int:
        for written in content, content.strip(), content.lstrip(), content.rstrip():
            if text.startswith(lead + written + following, start):
                return start + len(lead + written)
        # The template has rewritten the content, which still cannot hold a special token.
        if self.special.search(following) and (end := text.find(following, start)) >= 0:
            return end
        raise self._lost()

    def _marked_turns(self, marked: str) -> Rendered:
        text, trained, stop = marked.replace(_GENERATED, ""), [], 0
        for number, part in enumerate(marked.split(_GENERATED)):
            start, stop = stop, stop + len(part)
            if number % 2:
                is_ended = self.end_of_turn and part.rstrip().endswith(self.end_of_turn.strip())
                trained.append((start, stop if is_ended else self._turn_end(text, stop)))
        return Rendered(text, trained)

    def _turn_end(self, text: str, content_end: int) -> int:
        """After whatever tells a reader that the reply is over."""
        if self.end_of_turn and text.startswith(self.end_of_turn, content_end):
            return content_end + len(self.end_of_turn)
        if token := self._next_special.match(text, content_end):
            return token.end()
        return content_end if text[content_end:].strip() else len(text) + 1

    def _lost(self) -> ChatTemplateError:
        return ChatTemplateError(
            "it rewrites the turns, so the assistant's cannot be found unless they stand "
            "between {% generation %} and {% endgeneration %}"
        )
