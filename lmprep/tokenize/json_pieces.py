"""Hand a `tokenizer.json` to the compiled encoder, if that is known to equal the library on it."""

from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lmprep.tokenize.byte_level import LETTERS, spelled_bytes
from lmprep.tokenize.compiled.cutting.patterns import Members, read_pattern
from lmprep.tokenize.compiled.cutting.splitting import PatternRule
from lmprep.tokenize.compiled.pieces import (
    MAX_BYTES,
    Bpe,
    Obstacle,
    Pieces,
    Prepared,
    Spellings,
    first_obstacle,
)
from lmprep.tokenize.rewriting import SPACE_MARK, MarkedSpaces, Nfc, unchanged, with_prefix
from lmprep.tokenize.spelling import BYTE_PIECES, UTF8_BYTES
from lmprep.tokenize.split_rules import SPLIT_RULES
from lmprep.tokenize.tokenizers_library import Spec, digits, matching, normaliser

_NFC = {"type": "NFC"}
_MADE_BY_NFC = frozenset("K;`")  # the only ASCII that it makes of other characters
_MARK_SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": SPACE_MARK}

Prepare = Callable[[pa.Array], Prepared]


class _UnfitError(Exception):
    def __init__(self, obstacle: Obstacle) -> None:
        self.obstacle = obstacle


def _refuse(present: dict[Obstacle, object]) -> None:
    if obstacle := first_obstacle(present):
        raise _UnfitError(obstacle)


def json_pieces(spec: Spec, hidden: Collection[str]) -> Pieces | Obstacle:
    """`spec` is from `plain_spec`. No text gives the `hidden` tokens."""
    model = spec["model"]
    splitters = _steps(spec.get("pre_tokenizer"), "pretokenizers")
    byte_level = any(step["type"] == "ByteLevel" for step in splitters)
    try:
        _refuse(
            {
                Obstacle.MODEL: "merges" not in model,
                Obstacle.NO_BYTES: not byte_level and not model.get("byte_fallback"),
                Obstacle.AFFIXES: model.get("continuing_subword_prefix")
                or model.get("end_of_word_suffix"),
                Obstacle.SPACES: spec.get("piece_normalizer"),
            }
        )
        vocabulary = _Vocabulary(spec, hidden)
        normalisers = _steps(spec.get("normalizer"), "normalizers")
        build = _byte_level_pieces if byte_level else _character_pieces
        pieces = build(model, vocabulary, normalisers, splitters)
    except _UnfitError as unfit:
        return unfit.obstacle
    pa.default_memory_pool().release_unused()  # 60 MB, after the merges of a large vocabulary
    added_bytes = sum(len(token) for group in pieces.added for token in group)
    return Obstacle.SIZE if len(pieces.spellings.data) + added_bytes > MAX_BYTES else pieces


def _steps(settings: Spec | None, key: str) -> list[Spec]:
    if settings and settings["type"] == "Sequence":
        return [step for each in settings[key] for step in _steps(each, key)]
    return [settings] if settings else []


class _Vocabulary:
    def __init__(self, spec: Spec, hidden: Collection[str]) -> None:
        self.ids: dict[str, int] = spec["model"]["vocab"]
        self._merges = spec["model"]["merges"]
        numbers = self._numbers = np.fromiter(self.ids.values(), np.int32, len(self.ids))
        _refuse({Obstacle.IDS: not len(numbers) or np.bincount(numbers).max() > 1})
        tokens = np.full(numbers.max() + 1, "", object)
        tokens[numbers] = list(self.ids)
        tokens[[self.ids[each] for each in hidden if each in self.ids]] = ""
        self.tokens: list[str] = tokens.tolist()  # by id; empty if no text gives it

        added = [
            token
            for token in spec["added_tokens"]
            if not token["special"] and token["content"] not in hidden
        ]
        unusual = any(
            token["lstrip"] or token["rstrip"] or token["single_word"] or not token["content"]
            for token in added
        )
        _refuse({Obstacle.ADDED_TOKENS: unusual})
        # The library matches the first before it normalises, and the second after.
        self.raw = {each["content"]: each["id"] for each in added if not each["normalized"]}
        self.normalised = {each["content"]: each["id"] for each in added if each["normalized"]}

    def merges(self, spellings: Spellings) -> np.ndarray:
        """As `Bpe` takes them, less those with a token that no text gives."""
        if self._merges and isinstance(self._merges[0], str):
            pairs = pc.split_pattern(pa.array(self._merges, pa.string()), " ")
        else:
            pairs = pa.array(self._merges, pa.list_(pa.string()))
        _refuse({Obstacle.MERGES: (np.diff(pairs.offsets) != 2).any()})
        tokens = pa.concat_arrays([pairs.values, pc.binary_join(pairs, "")])
        found = pc.index_in(tokens, pa.array(list(self.ids), pa.string()))
        _refuse({Obstacle.MERGES: found.null_count})
        parts, joined = np.split(self._numbers[found.to_numpy()], [2 * len(pairs)])
        merges = np.stack([parts[::2], parts[1::2], joined, np.arange(len(pairs), dtype=np.int32)])
        spelled = np.diff(spellings.bounds) > 0
        return merges.compress(spelled[merges[:3]].all(axis=0), axis=1)


def _in_bytes(tokens: dict[str, int]) -> dict[bytes, int]:
    return {token.encode(): number for token, number in tokens.items()}


def _rule(source: str, members: Callable[[str], Members]) -> PatternRule:
    pattern = read_pattern(source, members)
    if not pattern or not (rule := PatternRule(pattern)).automata:
        raise _UnfitError(Obstacle.PATTERN)
    return rule


def _splitter_rule(step: Spec) -> PatternRule:
    if step["type"] == "Digits":
        return _rule("0" if step["individual_digits"] else "0+", lambda _: digits)
    isolating = step["type"] == "Split" and step["behavior"] == "Isolated"
    _refuse({Obstacle.SPLITTER: not isolating or "Regex" not in step["pattern"]})
    return _rule(step["pattern"]["Regex"], matching)


def _byte_level_pieces(
    model: Spec, vocabulary: _Vocabulary, normalisers: list[Spec], splitters: list[Spec]
) -> Pieces:
    *earlier, level = splitters
    byte_ids = np.array([vocabulary.ids.get(letter, -1) for letter in LETTERS], np.int32)
    _refuse(
        {
            Obstacle.NORMALISER: normalisers not in ([], [_NFC]),
            Obstacle.SPLITTER: level["type"] != "ByteLevel",
            Obstacle.SPACES: level.get("add_prefix_space", True),
            Obstacle.NO_BYTES: byte_ids[UTF8_BYTES].min() < 0
            and (model.get("unk_token") or model.get("byte_fallback")),
        }
    )
    rules = [_splitter_rule(step) for step in earlier]
    if level.get("use_regex", True):
        rules.append(_rule(SPLIT_RULES["gpt2"].pattern, matching))
    prepare: Prepare = unchanged
    if normalisers:
        normalise, raw = normaliser(_NFC), "".join(vocabulary.raw)
        may_be_made = not raw.isascii() or not _MADE_BY_NFC.isdisjoint(raw)
        changed = any(normalise(token) != token for token in vocabulary.normalised)
        _refuse({Obstacle.ADDED_TOKENS: may_be_made or changed})
        prepare = Nfc(normalise, vocabulary.raw)
    spellings = spelled_bytes(vocabulary.tokens)
    bpe = Bpe(vocabulary.merges(spellings), whole_chunks=bool(model.get("ignore_merges")))
    added = [_in_bytes(vocabulary.raw), _in_bytes(vocabulary.normalised)]
    return Pieces(spellings, byte_ids, bpe, prepare, added, rules)


def _spaces(
    normalisers: list[Spec], splitters: list[Spec], tokens: Collection[str]
) -> tuple[Prepare, list[PatternRule]]:
    """The ways in which converters from SentencePiece, lmprep's among them, treat spaces."""
    if not splitters:
        if not normalisers:
            return unchanged, []
        if normalisers == [{"type": "Prepend", "prepend": " "}] and not tokens:
            return with_prefix, []
        prefix = normalisers == [{"type": "Prepend", "prepend": SPACE_MARK}, _MARK_SPACES]
        _refuse({Obstacle.NORMALISER: not prefix and normalisers != [_MARK_SPACES]})
        return MarkedSpaces(tokens, first=prefix, later=prefix, doubled=True), []
    step = splitters[0]
    _refuse(
        {
            Obstacle.NORMALISER: normalisers,
            Obstacle.SPLITTER: len(splitters) > 1 or step["type"] != "Metaspace",
            Obstacle.SPACES: step.get("replacement") != SPACE_MARK
            or not step.get("add_prefix_space", True),
        }
    )
    scheme = step.get("prepend_scheme", "always")
    prepare = MarkedSpaces(tokens, first=scheme != "never", later=scheme == "always", doubled=False)
    return prepare, [_rule(" [^ ]*", matching)] if step.get("split", True) else []


def _character_pieces(
    model: Spec, vocabulary: _Vocabulary, normalisers: list[Spec], splitters: list[Spec]
) -> Pieces:
    prepare, rules = _spaces(normalisers, splitters, vocabulary.raw)
    tokens, added = vocabulary.tokens, "".join(vocabulary.raw)
    byte_ids = np.array([vocabulary.ids.get(token, -1) for token in BYTE_PIECES], np.int32)
    if isinstance(prepare, MarkedSpaces):  # rewriting the pieces once is quicker than every text
        _refuse(
            {
                Obstacle.SPACES: SPACE_MARK not in vocabulary.ids or " " in "".join(tokens),
                Obstacle.ADDED_TOKENS: " " in added or SPACE_MARK in added,
            }
        )
        tokens = [token.replace(SPACE_MARK, " ") for token in tokens]
    spellings = Spellings.of([token.encode() for token in tokens])
    merges = vocabulary.merges(spellings)
    _refuse(
        {
            Obstacle.NO_BYTES: byte_ids.min() < 0 or not all(tokens[n] for n in byte_ids),
            Obstacle.MERGES: model.get("ignore_merges") or np.isin(merges[:2], byte_ids).any(),
            Obstacle.ADDED_TOKENS: vocabulary.normalised,
        }
    )
    characters = {token: number for number, token in enumerate(tokens) if len(token) == 1}
    bpe = Bpe(merges, characters)
    return Pieces(spellings, byte_ids, bpe, prepare, [_in_bytes(vocabulary.raw)], rules)
