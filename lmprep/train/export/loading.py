"""`lmprep.load_model`: the module and tokenizer of a run, a checkpoint or an export."""

import json
from pathlib import Path
from typing import Any

import torch

from lmprep.curriculum.accounting.run_folder import MODEL_NAME, ShardPaths
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.models.building import build_model, hugging_face_converter, hugging_face_settings
from lmprep.models.hf.model import HfModel
from lmprep.models.pretrained import CONFIG_NAME
from lmprep.models.registry import FAMILIES, resolve_model
from lmprep.storage.files import StrPath
from lmprep.storage.manifests import folder_kind
from lmprep.tokenize import info
from lmprep.tokenize.base import ByteTokenizer, Tokenizer
from lmprep.tokenize.sentencepiece_model import SentencePieceTokenizer
from lmprep.tokenize.tokenizer_json import HuggingFaceTokenizer
from lmprep.train import checkpoints
from lmprep.train.export.manifest import ExportManifest

_READ = (CONFIG_NAME, MODEL_NAME, info.MODEL_NAME, info.JSON_NAME)


def load_model(
    path: StrPath, *, device: str | torch.device = "cpu", shards: ShardPaths = ()
) -> tuple[LanguageModel, Tokenizer | None]:
    """The torch module, in evaluation mode, and the tokenizer of a run, a checkpoint or an export.

    `model.logits(ids)` scores int64 [rows, positions]; the tokenizer has `encode` and `decode`, and
    is None if the tokens were imported without one. Only a run of format version 1 needs `shards`.
    """
    folder, place = Path(path), _device(device)
    kind = folder_kind(folder)  # an export that was pushed and downloaded again has no manifest
    if kind != ExportManifest.KIND and (kind or not (folder / CONFIG_NAME).exists()):
        model, curriculum, _ = checkpoints.load_model(folder, place, shards)
        return model, curriculum.tokenizer() if curriculum.tokenizer_info else None
    for file in ExportManifest.read(folder).files if kind else []:
        if file.path in _READ:
            file.check(folder, "restore it from a copy, or export the run again")
    try:
        config = json.loads((folder / CONFIG_NAME).read_bytes())
        with torch.random.fork_rng(devices=[]):
            model, tokenizer = (_from_hf if "model_type" in config else _from_plain)(folder, config)
    except (ValueError, KeyError, OSError) as error:
        raise LmprepError(
            f"{folder} is not a whole export of lmprep ({error!r}); name a run, or a folder made "
            "by `lmprep export RUN`"
        ) from error
    return model.to(place).eval(), tokenizer


def _device(device: str | torch.device) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:  # the second, from a build without CUDA
        raise LmprepError(f'cannot use the device {device!r} ({error}); try "cpu"') from None


def _tokenizer(folder: Path, eod_id: int | None, vocab_size: int) -> Tokenizer | None:
    if (path := folder / info.JSON_NAME).exists():
        return HuggingFaceTokenizer(path.read_bytes(), str(path), eod_id)
    if (path := folder / info.MODEL_NAME).exists():
        return SentencePieceTokenizer(path.read_bytes(), str(path), eod_id)
    bytes_ = ByteTokenizer()  # it has no files
    return bytes_ if (eod_id, vocab_size) == (bytes_.info.eod_id, bytes_.info.vocab_size) else None


def _from_plain(folder: Path, config: dict[str, Any]) -> tuple[LanguageModel, Tokenizer | None]:
    if config["model"]["family"] not in FAMILIES:
        raise LmprepError(
            f"{folder} holds only the weights of your own model; load its run, or build the module "
            "and fill it with safetensors.torch.load_model"
        )
    sizes = {key: config[key] for key in ("vocab_size", "seq_len", "eod_id")}
    model = build_model(resolve_model(config["model"]), **sizes)
    checkpoints.load_weights(model.net if isinstance(model, HfModel) else model, folder)
    return model, _tokenizer(folder, config["eod_id"], config["vocab_size"])


def _from_hf(folder: Path, config: dict[str, Any]) -> tuple[LanguageModel, Tokenizer | None]:
    settings, eod_id = hugging_face_settings(config, folder), config["eos_token_id"]
    seq_len = config.get("max_position_embeddings", 1)  # a model without positions has no limit
    model = build_model(settings, vocab_size=config["vocab_size"], seq_len=seq_len, eod_id=eod_id)
    if isinstance(model, HfModel):
        model.load_pretrained(folder)
    else:
        _fill_by_exported_names(model, folder, config, seq_len)
    return model, _tokenizer(folder, eod_id, config["vocab_size"])


def _fill_by_exported_names(
    model: LanguageModel, folder: Path, config: dict[str, Any], seq_len: int
) -> None:
    """Converting the empty model gives its own tensors under their exported names."""
    settings = model.settings
    convert = hugging_face_converter(type(settings))
    assert convert
    expected, places = convert(settings, model.state_dict(), seq_len)
    stored = dict(checkpoints.read_tensors(folder / MODEL_NAME))
    differing = [key for key, value in expected.items() if config.get(key, value) != value]
    if differing := differing or sorted(stored.keys() ^ places.keys()):
        raise ValueError(f"{differing[0]} differs from that of a {settings.family} model")
    for name, tensor in stored.items():
        places[name].copy_(tensor)
