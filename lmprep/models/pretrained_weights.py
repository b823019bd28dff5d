"""Fills a new model with the weights that `model.pretrained` names."""

import pickle
from importlib import import_module
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn

from lmprep.errors import LmprepError
from lmprep.models.pretrained import find_config, find_file, is_plain_export, local_path
from lmprep.models.script_checkpoints import StoredWeights, script_weights
from lmprep.models.settings import ModelSettings
from lmprep.models.weights import Weights, distinct_weights
from lmprep.storage.files import read_json
from lmprep.storage.manifests import MANIFEST_NAME, FileRecord

_WEIGHT_FILES = ("model.safetensors", "pytorch_model.bin")


def _weight_files(pretrained: str, recipe_folder: Path) -> list[Path]:
    for name in _WEIGHT_FILES:
        if path := find_file(pretrained, recipe_folder, name):
            return [path]
        if index := find_file(pretrained, recipe_folder, f"{name}.index.json"):
            # A part that is absent shows up later, as missing weights.
            parts = sorted(set(read_json(index).get("weight_map", {}).values()))
            return [path for part in parts if (path := find_file(pretrained, recipe_folder, part))]
    raise LmprepError(
        f"model.pretrained: {pretrained} has neither {' nor '.join(_WEIGHT_FILES)}; "
        "name a model with its weights"
    )


def _check_exported(path: Path) -> None:
    """Against the manifest, if `lmprep export` wrote one beside it."""
    manifest = path.with_name(MANIFEST_NAME)
    if manifest.is_file() and (exported := read_json(manifest)).get("kind") == "model":
        for file in map(FileRecord.model_validate, exported["files"]):
            if file.path == path.name:
                file.check(path.parent, "restore it from a copy, or export the run again")


def _read_weights(path: Path) -> Weights:
    _check_exported(path)
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        return dict(torch.load(path, map_location="cpu", weights_only=True))
    except (SafetensorError, pickle.UnpicklingError, RuntimeError, EOFError, OSError) as error:
        raise LmprepError(
            f"model.pretrained: {path} is damaged, or holds more than plain tensors; fetch it again"
        ) from error


def _stored_weights(settings: ModelSettings, pretrained: str, folder: Path) -> StoredWeights:
    if (path := local_path(pretrained, folder)).is_file():
        return script_weights(settings.family, path)
    weights: Weights = {}
    for path in _weight_files(pretrained, folder):
        weights |= _read_weights(path)
    if is_plain_export(read_json(find_config(pretrained, folder))):
        return StoredWeights({settings.WRAPPER_PREFIX + name: t for name, t in weights.items()})
    return StoredWeights(import_module(f"lmprep.models.{settings.family}.hf").our_weights(weights))


def fitting_weights(model: nn.Module, settings: ModelSettings, recipe_folder: Path) -> Weights:
    """The stored weights, which must match those of `model` in name and shape."""
    pretrained, needed = str(settings.pretrained), distinct_weights(model)
    # This also refuses a model of another family.
    keys = "".join(f"{key}; " for key in settings.unlike_pretrained(recipe_folder))
    stored, their_names = _stored_weights(settings, pretrained, recipe_folder)
    for name in needed | stored:
        ours, theirs = (list(t[name].shape) if name in t else "absent" for t in (needed, stored))
        if ours != theirs:
            shown = f"{their_names[name]} ({name})" if their_names.get(name, name) != name else name
            raise LmprepError(
                f"model.pretrained: {shown} is {theirs} in {pretrained}, but {ours} in this model; "
                f"{keys}remove the sizes from [model], and check that the weights are complete"
            )
    return stored


@torch.no_grad()
def load_pretrained(model: nn.Module, settings: ModelSettings, recipe_folder: Path) -> None:
    stored = fitting_weights(model, settings, recipe_folder)
    for name, tensor in distinct_weights(model).items():
        tensor.copy_(stored[name])
