"""The ids of conversations, and which of them are trained on.

A rendered conversation is cut at its special tokens. The pieces go through the tokenizer's encoder
as documents, and each one's separator is then replaced by the special token that follows it.
"""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from lmprep.prep.conversations import Message
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.chat.template import ESCAPE, ChatTemplate, Rendered


class EncodedChats(NamedTuple):
    ids: np.ndarray  # flat, with a separator after each conversation
    lengths: np.ndarray
    trained: np.ndarray  # a bool for each id


class _Piece(NamedTuple):
    start: int  # in the rendered text
    stop: int
    next_id: int


class ChatEncoder:
    """For a tokenizer with a chat template. Several threads may use it at once."""

    def __init__(self, tokenizer: Tokenizer) -> None:
        info = tokenizer.info
        assert info.chat_template is not None
        self._special = {t: found for t, found in tokenizer.special_tokens().items() if len(t) > 1}
        names = {"eos_token": tokenizer.separator()}
        if bos := next((t for t, found in self._special.items() if found.id == info.bos_id), None):
            names["bos_token"] = bos
        names |= {key: token for key, token in info.config.items() if key.endswith("_token")}
        self.template = ChatTemplate(info.chat_template, self._special, names)
        self._eod_id, self._token_bytes = info.eod_id, tokenizer.token_bytes()
        unspaced = tokenizer.without_first_space()
        self._encoder, self._spaces_first = unspaced or tokenizer, unspaced is not None

    def end_of_turn_id(self) -> int | None:
        token = self.template.special.search(self.template.end_of_turn)
        return self._special[token[0]].id if token else None

    def prompt_ids(self, messages: Sequence[Message]) -> list[int]:
        """The ids after which the assistant replies."""
        return list(self.encode([Rendered(self.template.prompt(messages), [])]).ids[:-1].tolist())

    def encode(self, chats: Iterable[Rendered]) -> EncodedChats:
        texts: list[str] = []
        next_ids: list[int] = []
        firsts: list[int] = []  # each conversation's first piece
        edges: list[tuple[int, str]] = []  # where training starts or stops: a piece, and its head
        for text, trained in chats:
            pieces = self._pieces(text)
            starts = [piece.start for piece in pieces]
            firsts.append(len(texts))
            for edge in (edge for both in trained for edge in both):
                number = bisect_right(starts, edge) - 1
                start, stop, _ = pieces[number]
                if edge > len(text) or (edge > stop and text[stop:edge].strip()):
                    edges.append((len(texts) + number + 1, ""))  # after the token that follows
                else:
                    edges.append((len(texts) + number, self._plain(text, start, min(edge, stop))))
            texts += [self._plain(text, start, stop) for start, stop, _ in pieces]
            next_ids += [piece.next_id for piece in pieces]
        ids, bounds = self._encode_texts(texts)
        ids[bounds[1:] - 1] = next_ids
        trained_ids = self._trained(ids, bounds, edges)
        trained_ids[bounds[firsts]] = False  # nothing in its conversation comes before it
        return EncodedChats(ids, np.diff(bounds[[*firsts, len(texts)]]), trained_ids)

    def _pieces(self, text: str) -> list[_Piece]:
        pieces, start = [], 0
        for match in self.template.special.finditer(text):
            token, stop = self._special[match[0]], match.start()
            if token.lstrip:
                stop = start + len(text[start:stop].rstrip())
            pieces.append(_Piece(start, stop, token.id))
            start = len(text) - len(text[match.end() :].lstrip()) if token.rstrip else match.end()
        return [*pieces, _Piece(start, len(text), self._eod_id)]

    def _plain(self, text: str, start: int, stop: int) -> str:
        plain = text[start:stop].replace(ESCAPE, "")
        needs_space = self._spaces_first and not start and plain[:1] not in " \u2581"
        return f" {plain}" if needs_space else plain

    def _encode_texts(self, texts: list[str]) -> tuple[np.ndarray, np.ndarray]:
        """The ids, with a separator after each text, and the texts' bounds in them."""
        ids, lengths = self._encoder.encode_documents(pa.array(texts, pa.large_string()), bos=False)
        return ids, np.append(0, lengths.cumsum())

    def _bytes_before(self, ids: np.ndarray) -> np.ndarray:
        return np.append(0, self._token_bytes[ids].cumsum())

    def _sizes(self, texts: list[str]) -> np.ndarray:
        """In bytes of their tokens, which allows for an added space and for normalisation."""
        numbers = {text: number for number, text in enumerate(dict.fromkeys(texts))}
        ids, bounds = self._encode_texts(list(numbers))
        before = self._bytes_before(ids)
        return (before[bounds[1:] - 1] - before[bounds[:-1]])[[numbers[text] for text in texts]]

    def _trained(
        self, ids: np.ndarray, bounds: np.ndarray, edges: list[tuple[int, str]]
    ) -> np.ndarray:
        """A token that lies across an edge is trained."""
        pieces = np.array([piece for piece, _ in edges], np.int64)
        firsts, lasts = bounds[pieces], np.append(bounds[1:] - 1, len(ids))[pieces]
        before = self._bytes_before(ids)
        offsets = before[firsts] + self._sizes([head for _, head in edges])
        places = before.searchsorted(offsets)
        places[::2] = before.searchsorted(offsets[::2], "right") - 1
        trained = np.zeros(len(ids), bool)
        for start, stop in places.clip(firsts, lasts).reshape(-1, 2).tolist():
            trained[start:stop] = True
        return trained
