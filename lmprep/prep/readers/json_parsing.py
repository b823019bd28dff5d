"""JSON values from bytes: one from a line, or one at a time from a text of any size.

Both take what Python's `json` writes, NaN and lone surrogates included. No streaming library
does: ijson refuses NaN, and in C changes the text around a lone surrogate without a word;
json-stream refuses lone surrogates. Neither can name a record's line, or skip one with bad bytes.
"""

import json
import re
from collections.abc import Iterator
from itertools import islice
from typing import Any

import orjson

from lmprep.errors import LmprepError
from lmprep.prep.readers import decoding
from lmprep.prep.readers.fields import Fault, describe, quoted_names
from lmprep.storage.streams import BLOCK_BYTES

MAX_NESTING = 500  # always read; the parsers give up somewhere between this and 1,024 levels

_TOO_DEEP = f"nested deeper than the limit of {MAX_NESTING} levels"
_SPACE = re.compile("(?:[ \t\r\n\x1a]++|\xef\xbb\xbf)*+")
_OPEN_STRING = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+\\?\Z')
# int() refuses very long numbers.
_DECODER = json.JSONDecoder(parse_int=lambda text: int(text) if len(text) <= 20 else float(text))


def parse_record(data: bytes) -> Any:
    """The value, or a `Fault`."""
    try:
        return orjson.loads(data)
    except orjson.JSONDecodeError:
        pass  # orjson also refuses NaN and lone surrogates
    try:
        return _DECODER.decode(data.decode().strip("\ufeff\r\n\x1a"))
    except UnicodeDecodeError:
        return decoding.BAD_BYTES
    except json.JSONDecodeError as error:
        problem = error.msg.removesuffix(" at").removesuffix(" starting")
        return Fault("malformed", f"malformed JSON ({problem} at column {error.colno})")
    except RecursionError:
        return Fault("malformed", _TOO_DEEP)


class JsonStream:
    """Holds a window of the text as Latin-1, so a character is a byte, and lets `json` parse it."""

    def __init__(self, blocks: Iterator[bytes], shown: str) -> None:
        self._blocks = (block.decode("latin-1") for block in blocks if block)
        self._shown, self._text, self._at = shown, "", 0
        self.line, self.taken = 1, 0

    def _advance(self, to: int) -> None:
        self.line += self._text.count("\n", self._at, to)
        self.taken += to - self._at
        self._at = to

    def _read_more(self) -> bool:
        """Double what is held, so that a long value is parsed only a few times."""
        held = len(self._text) - self._at
        if held > decoding.MAX_DOCUMENT_BYTES:
            fix = "if it holds a list of records, pass --records PATH"
            raise decoding.too_large(f"{self._shown}, line {self.line},", fix)
        wanted = min(held, decoding.MAX_DOCUMENT_BYTES - held)
        more = list(islice(self._blocks, 1 + wanted // BLOCK_BYTES))
        self._text, self._at = "".join([self._text[self._at :], *more]), 0
        return bool(more)

    def _broken(self, problem: str) -> LmprepError:
        return LmprepError(
            f"{self._shown}, line {self.line}: {problem}. Past that point its records cannot be "
            "told apart, so they cannot be skipped; fix the file, or fetch it again"
        )

    def _peek(self) -> str:
        """The next character that is not white space, or "" at the end."""
        while True:
            self._advance(_SPACE.match(self._text, self._at).end())  # type: ignore[union-attr]
            if self._at < len(self._text) - 2 or not self._read_more():  # a BOM has three bytes
                return self._text[self._at : self._at + 1]

    def _skip(self, character: str) -> bool:
        if found := self._peek() == character:
            self._advance(self._at + 1)
        return found

    def _decode(self) -> tuple[Any, int]:
        """The next value as Latin-1 gives it, and where it ends."""
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                offset, problem = error.pos - self._at, error.msg
            except RecursionError:
                raise self._broken(_TOO_DEEP) from None
            else:
                length = end - self._at
                if end > len(self._text) - 16 and self._read_more():
                    continue  # a number may go on in the next block
                return value, self._at + length
            grew = self._at + offset > len(self._text) - 16 and self._read_more()
            while _OPEN_STRING.match(self._text, self._at + offset) and self._read_more():
                grew = True  # to parse an endless string would take several times its size
            if not grew:
                self._advance(self._at + offset)
                raise self._broken(f"malformed or truncated JSON ({problem})")

    def _value(self) -> tuple[Any, int]:
        """The next value, and its line."""
        self._peek()
        value, end = self._decode()
        if not (text := self._text[self._at : end]).isascii():
            value = parse_record(text.encode("latin-1"))
        line = self.line
        self._advance(end)
        return value, line

    def _items(self, end: str) -> Iterator[None]:
        """Stops before each item of the list or object that was just opened."""
        while not self._skip(end):
            yield
            if not self._skip(",") and self._peek() != end:
                raise self._broken(f"malformed or truncated JSON (expecting ',' or {end!r})")

    def _below_keys(self, steps: list[str]) -> Iterator[tuple[Any, int]]:
        line, keys = self.line, []
        for _ in self._items("}"):
            key = self._value()[0]
            if not isinstance(key, str) or not self._skip(":"):
                raise self._broken("malformed or truncated JSON (expecting a key and ':')")
            if steps[0] in (key, "*"):
                yield from self._below(steps[1:])
            else:
                self._value()
            if steps[0] != "*":
                keys.append(key)
        if steps[0] not in ("*", *keys):
            detail = f"no field {steps[0]!r} for --records; it has {quoted_names(keys)}"
            yield Fault("missing", detail), line

    def _below(self, steps: list[str], *, in_list: bool = False) -> Iterator[tuple[Any, int]]:
        if not in_list and self._skip("["):
            for _ in self._items("]"):
                yield from self._below(steps, in_list=True)
        elif not steps:
            yield self._value()
        elif self._skip("{"):
            yield from self._below_keys(steps)
        else:
            value, line = self._value()
            yield Fault("missing", f"--records meets {describe(value)} before {steps[0]!r}"), line

    def records(self, path: str | None) -> Iterator[tuple[Any, int]]:
        """Each value at `path`, or at the top, with its line. A list stands for its items."""
        while self._peek():
            yield from self._below(path.split(".") if path else [])
