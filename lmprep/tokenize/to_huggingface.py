"""Save any tokenizer as files from which `transformers.AutoTokenizer` gives the same ids."""

import base64
import json
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.storage.files import write_atomic
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.info import CONFIG_NAME, JSON_NAME
from lmprep.tokenize.rewriting import SPACE_MARK
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.sentencepiece_pieces import is_lossless
from lmprep.tokenize.spelling import BYTE_PIECES, END_OF_TEXT, halves
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer, vocabulary_of
from lmprep.tokenize.tokenizers_library import Library, Spec

_BYTE_DECODERS = [{"type": "ByteFallback"}, {"type": "Fuse"}]
_OUT_OF_REACH = -1e6  # a unigram score at which a piece never beats its own spelling
_TRIAL_TEXTS = ("The fox, 12 years old.", " if x:\n\ty  =  1\n\n", "naïve ｆｏｘ 猫 ж 🙂")


def save_for_transformers(
    tokenizer: Tokenizer, folder: Path, *, bos: bool, seq_len: int
) -> int | None:
    """Write `tokenizer.json` and `tokenizer_config.json`, and give the id for padding, if any.

    With `bos`, every text gets a BOS.
    """
    info, spec = tokenizer.info, _to_spec(tokenizer)
    tokens: dict[int | None, str] = {number: token for token, number in vocabulary_of(spec).items()}
    added = {token["content"] for token in spec.get("added_tokens", [])}
    unknown = tokens.get(spec["model"].get("unk_id"), spec["model"].get("unk_token"))
    # Scorers open a text with the BOS if one is named, and a model may never have seen it.
    seen_bos = info.bos_id if "bos_token" in (info.chat_template or "") else None
    wanted = {"unk_token": unknown, "bos_token": tokens.get(seen_bos)} | info.config
    # transformers would make any other token special, or give it an id that the model lacks.
    config = {k: v for k, v in wanted.items() if not k.endswith("_token") or v in added}
    if bos and info.bos_id is not None:
        config["bos_token"] = tokens[info.bos_id]
        spec["post_processor"] = _prepending(tokens[info.bos_id], info.bos_id)
    if "eos_token" in info.config and "eos_token" in (template := info.chat_template or ""):
        # In the export that name goes to the separator, and the template must keep its meaning.
        eos = json.dumps(info.config["eos_token"], ensure_ascii=False)
        config["chat_template"] = f"{{% set eos_token = {eos} %}}\n{template}"
    config |= {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokens[info.eod_id],
        "add_bos_token": bos,
        "add_eos_token": False,
        # A separator that is an ordinary piece, such as a line end, must still join its neighbours.
        "split_special_tokens": tokens[info.eod_id] not in added,
        "model_max_length": seq_len,
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    write_atomic(folder / JSON_NAME, json.dumps(spec, ensure_ascii=False))
    write_atomic(folder / CONFIG_NAME, json.dumps(config, indent=2) + "\n")
    return vocabulary_of(spec).get(config.get("pad_token") or "")


def _to_spec(tokenizer: Tokenizer) -> Spec:
    if isinstance(tokenizer, SentencePieceTokenizer):
        spec = _from_sentencepiece(tokenizer.model)
        _check_ids(spec, tokenizer)
        return spec
    if isinstance(tokenizer, HuggingFaceTokenizer):
        return tokenizer.spec()
    vocab = {piece: number for number, piece in enumerate([*BYTE_PIECES, END_OF_TEXT])}
    model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
    return _spec(model, [END_OF_TEXT], [], _BYTE_DECODERS)


def _check_ids(spec: Spec, tokenizer: SentencePieceTokenizer) -> None:
    """For a unigram model only their count, since each library breaks ties in its own way."""
    theirs, unigram = Library(spec), spec["model"]["type"] == "Unigram"
    symbols = "a".join(_user_symbols(tokenizer.model)[:100])
    for text in (*_TRIAL_TEXTS, f"a{symbols} a"):
        ids, wanted = theirs.encode([text])[0].tolist(), tokenizer.encode(text)
        if len(ids) != len(wanted) if unigram else ids != wanted:
            raise LmprepError(
                "transformers has no equivalent of this SentencePiece model: it would give "
                f"{text!r} other ids than training did; use --format safetensors"
            )


def _user_symbols(proto: Any) -> list[str]:
    """Longest first, as SentencePiece matches them."""
    pieces = (p.piece.replace(SPACE_MARK, " ") for p in proto.pieces if p.type == p.USER_DEFINED)
    return sorted(pieces, key=len, reverse=True)


def _spec(model: Spec, special: list[str], normalizers: list[Spec], decoders: list[Spec]) -> Spec:
    ids = vocabulary_of({"model": model})
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": True, "normalized": False} | flags
            for token in special
        ],
        "normalizer": {"type": "Sequence", "normalizers": normalizers} if normalizers else None,
        "pre_tokenizer": None,
        "post_processor": None,
        "decoder": {"type": "Sequence", "decoders": decoders},
        "model": model,
    }


def _prepending(token: str, number: int) -> Spec:
    bos = {"SpecialToken": {"id": token, "type_id": 0}}
    first, second = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [bos, first],
        "pair": [bos, first, bos, second],
        "special_tokens": {token: {"id": token, "ids": [number], "tokens": [token]}},
    }


def _from_sentencepiece(proto: Any) -> Spec:
    """The pieces get real spaces, so that a literal U+2581 falls to bytes here as in `encode`."""
    trainer, kinds = proto.trainer_spec, proto.SentencePiece
    if (
        trainer.model_type not in (trainer.BPE, trainer.UNIGRAM)
        or trainer.treat_whitespace_as_suffix
    ):
        raise LmprepError(
            "transformers has no equivalent of this SentencePiece model; use --format safetensors"
        )
    pieces = [(p.piece.replace(SPACE_MARK, " "), p.score, p.type) for p in proto.pieces]
    normal = {text: score for text, score, kind in pieces if kind == kinds.NORMAL}
    unknown = next((n for n, piece in enumerate(pieces) if piece[2] == kinds.UNKNOWN), None)
    symbols = _user_symbols(proto)
    model: Spec = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == trainer.BPE:
        model |= {
            "type": "BPE",
            "vocab": {text: number for number, (text, _, _) in enumerate(pieces)},
            "merges": _merges(normal),
            "unk_token": None if unknown is None else pieces[unknown][0],
            "fuse_unk": True,
            "ignore_merges": bool(symbols),  # no merge makes a user's symbol
        }
    else:
        scores = normal | dict.fromkeys(symbols, 0.0)
        vocab = [[text, scores.get(text, _OUT_OF_REACH)] for text, _, _ in pieces]
        model |= {"type": "Unigram", "vocab": vocab, "unk_id": unknown}
    special = [text for text, _, kind in pieces if kind in (kinds.CONTROL, kinds.UNKNOWN)]
    decoders: list[Spec] = list(_BYTE_DECODERS)
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    lacking: list[str] = []
    if trainer.model_type == trainer.UNIGRAM:
        # A character that only reserved pieces have scores lower than any piece, so `<0x41>` would
        # otherwise beat its own spelling.
        reserved = {text for text, _, _ in pieces} - normal.keys() - set(symbols)
        lacking = sorted(set("".join(reserved)) - set("".join(normal)))
    spec = _spec(model, special, _normalizers(proto), decoders)
    return spec | {"pre_tokenizer": _isolating([*symbols, *lacking])}


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best piece first."""
    best_first = sorted(scores, key=lambda piece: -scores[piece])
    return [pair for piece in best_first for pair in reversed(halves(piece, scores))]


def _isolating(texts: list[str]) -> Spec | None:
    """Split before and after each of these. Added tokens would each get a dummy space behind."""
    pattern = {"Regex": "|".join("".join(f"\\x{{{ord(c):x}}}" for c in text) for text in texts)}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return split if texts else None


def _normalizers(proto: Any) -> list[Spec]:
    settings = proto.normalizer_spec
    steps: list[Spec] = []
    if settings.precompiled_charsmap:
        rules = base64.b64encode(settings.precompiled_charsmap).decode()
        steps.append({"type": "Precompiled", "precompiled_charsmap": rules})
    replacements = [] if is_lossless(proto) else [(SPACE_MARK, " ")]
    if settings.remove_extra_whitespaces:
        replacements += [(" {2,}", " "), (r"\A | \z", "")]
    steps += [
        {"type": "Replace", "pattern": {"Regex": pattern}, "content": content}
        for pattern, content in replacements
    ]
    return steps + [{"type": "Prepend", "prepend": " "}] * settings.add_dummy_prefix
