"""A tokenizer as the `tokenizer.model` of an export, which llama.cpp's converter reads."""

from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

from lmprep.tokenize.base import Tokenizer
from lmprep.tokenize.info import MODEL_NAME
from lmprep.tokenize.rewriting import SPACE_MARK
from lmprep.tokenize.spelling import BYTE_PIECES, END_OF_TEXT


def without_paths(content: bytes) -> bytes:
    """SentencePiece's trainer records where its input and output were."""
    model = ModelProto.FromString(content)
    fields = [
        (model.trainer_spec, "input"),
        (model.trainer_spec, "model_prefix"),
        (model.trainer_spec, "seed_sentencepieces_file"),
        (model.normalizer_spec, "normalization_rule_tsv"),
        (model.denormalizer_spec, "normalization_rule_tsv"),
    ]
    private = [(spec, name) for spec, name in fields if getattr(spec, name)]
    for spec, name in private:
        spec.ClearField(name)
    return bytes(model.SerializeToString()) if private else content


def _of_bytes() -> bytes:
    """A space has to be a piece. The format also demands the last two ids, which never occur."""
    model, kinds = ModelProto(), ModelProto.SentencePiece
    pieces = [(piece, kinds.BYTE) for piece in BYTE_PIECES]
    pieces += [(END_OF_TEXT, kinds.CONTROL), pieces[ord(" ")], ("<unk>", kinds.UNKNOWN)]
    pieces[ord(" ")] = SPACE_MARK, kinds.NORMAL
    for piece, kind in pieces:
        model.pieces.add(piece=piece, type=kind)
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    trainer.model_type, trainer.byte_fallback, trainer.eos_piece = trainer.BPE, True, END_OF_TEXT
    normalizer.add_dummy_prefix = normalizer.remove_extra_whitespaces = False
    return bytes(model.SerializeToString())


def sentencepiece_file(tokenizer: Tokenizer) -> bytes | None:
    """None for a `tokenizer.json`, which the converter reads itself."""
    if tokenizer.info.kind == "sentencepiece":
        return without_paths(tokenizer.files[MODEL_NAME])
    return _of_bytes() if tokenizer.info.kind == "bytes" else None
