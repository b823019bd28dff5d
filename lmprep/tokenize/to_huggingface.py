"""Save any tokenizer as files from which `transformers.AutoTokenizer` gives the same ids."""

import base64
import json
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.storage.files import write_atomic
from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.info import CONFIG_NAME, JSON_NAME
from lmprep.tokenize.rewriting import SPACE_MARK
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.sentencepiece_pieces import is_lossless
from lmprep.tokenize.tokenizer_json import plain_spec, vocabulary_of

Spec = dict[str, Any]

_BYTES_EOD = "<|endoftext|>"
_BYTE_DECODERS = [{"type": "ByteFallback"}, {"type": "Fuse"}]
_OUT_OF_REACH = -1e6  # a unigram score at which a piece never beats its own spelling


def save_for_transformers(tokenizer: Tokenizer, folder: Path, *, bos: bool = False) -> None:
    """Write `tokenizer.json` and `tokenizer_config.json`. With `bos`, every text gets a BOS."""
    info = tokenizer.info
    if isinstance(tokenizer, SentencePieceTokenizer):
        spec = _from_sentencepiece(tokenizer.model)
    elif info.kind == "bytes":
        vocab = {f"<0x{byte:02X}>": byte for byte in range(256)} | {_BYTES_EOD: info.eod_id}
        model = {"type": "BPE", "vocab": vocab, "merges": [], "byte_fallback": True}
        spec = _spec(model, {_BYTES_EOD: True}, [], _BYTE_DECODERS)
    else:
        spec = plain_spec(json.loads(tokenizer.files[JSON_NAME]))
    tokens = {number: token for token, number in vocabulary_of(spec).items()}
    config = {
        "tokenizer_class": "PreTrainedTokenizerFast",
        "eos_token": tokens[info.eod_id],
        "split_special_tokens": True,  # as in the shards, text that spells one is ordinary text
        "clean_up_tokenization_spaces": False,
        "model_input_names": ["input_ids", "attention_mask"],
    }
    if info.bos_id is not None:
        config["bos_token"] = tokens[info.bos_id]
        if bos:
            spec["post_processor"] = _prepending(tokens[info.bos_id], info.bos_id)
    write_atomic(folder / JSON_NAME, json.dumps(spec, ensure_ascii=False))
    write_atomic(folder / CONFIG_NAME, json.dumps(config, indent=2) + "\n")


def _spec(
    model: Spec, added: dict[str, bool], normalizers: list[Spec], decoders: list[Spec]
) -> Spec:
    """`added` says of each token matched before the model whether it is special."""
    ids = vocabulary_of({"model": model})
    flags = {"single_word": False, "lstrip": False, "rstrip": False}
    return {
        "version": "1.0",
        "added_tokens": [
            {"id": ids[token], "content": token, "special": special, "normalized": False} | flags
            for token, special in added.items()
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
    model: Spec = {"byte_fallback": trainer.byte_fallback}
    if trainer.model_type == trainer.BPE:
        model |= {
            "type": "BPE",
            "vocab": {text: number for number, (text, _, _) in enumerate(pieces)},
            "merges": _merges(normal),
            "unk_token": None if unknown is None else pieces[unknown][0],
            "fuse_unk": True,
        }
    else:
        vocab = [[text, normal.get(text, _OUT_OF_REACH)] for text, _, _ in pieces]
        model |= {"type": "Unigram", "vocab": vocab, "unk_id": unknown}
    added = {
        text: kind != kinds.USER_DEFINED
        for text, _, kind in pieces
        if kind in (kinds.CONTROL, kinds.UNKNOWN, kinds.USER_DEFINED)
    }
    decoders: list[Spec] = list(_BYTE_DECODERS)
    if proto.normalizer_spec.add_dummy_prefix:
        decoders.append({"type": "Strip", "content": " ", "start": 1, "stop": 0})
    spec = _spec(model, added, _normalizers(proto), decoders)
    if trainer.model_type == trainer.UNIGRAM:
        spec["pre_tokenizer"] = _isolating({text for text, _, _ in pieces} - normal.keys(), normal)
        warn(
            "transformers breaks ties between equally likely unigram segmentations in its own way, "
            'so runs such as "---" may be split in another order than in training'
        )
    if not is_lossless(proto) or not all(added.values()):
        warn(
            "transformers only approximates SentencePiece's normalisation and user-defined "
            "symbols, so unusual text may get other ids than in training"
        )
    return spec


def _merges(scores: dict[str, float]) -> list[tuple[str, str]]:
    """SentencePiece joins any two neighbours that spell a piece, the best piece first."""
    return [
        (piece[:cut], piece[cut:])
        for piece in sorted(scores, key=lambda piece: -scores[piece])
        for cut in range(len(piece) - 1, 0, -1)
        if piece[:cut] in scores and piece[cut:] in scores
    ]


def _isolating(reserved: set[str], normal: dict[str, float]) -> Spec | None:
    """Split at the characters of reserved pieces that no other piece has.

    Such a character scores lower than any piece, so `<s>` would otherwise beat its own spelling.
    """
    lacking = sorted(set("".join(reserved)) - set("".join(normal)))
    pattern = {"Regex": "[" + "".join(f"\\x{{{ord(c):x}}}" for c in lacking) + "]"}
    split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
    return split if lacking else None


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
