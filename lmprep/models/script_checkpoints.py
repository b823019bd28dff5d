"""Reads the checkpoint files of published training scripts, and runs no code that is in them.

A family that has such a script describes its layout in `script.py`:

    RENAMES                   a pattern at the start of their names -> ours; None drops the tensor
    sizes(weights, config)    the keys of `[model]`
    adjusted(weights)         what renaming alone does not do
"""

import pickle
import re
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lmprep.errors import LmprepError
from lmprep.models.weights import Weights

_WRAPPERS = re.compile(r"^module\.|_orig_mod\.")  # what DDP and `torch.compile` add to names


class StoredWeights(NamedTuple):
    tensors: Weights  # by our names
    their_names: dict[str, str] = {}  # where those differ


class _Inert:
    """Takes the place of every class and function that a file names, such as its config class."""

    state: Any = None

    def __init__(self, *arguments: object) -> None:
        pass

    def __setstate__(self, state: object) -> None:
        self.state = state


def _unpickled(path: Path) -> object:
    """Even what another library has allowed, as Megatron does on import, is made inert."""
    allowed = torch.serialization.get_safe_globals()
    torch.serialization.clear_safe_globals()
    try:
        named = torch.serialization.get_unsafe_globals_in_checkpoint(path)
        with torch.serialization.safe_globals([(_Inert, name) for name in named]):
            return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except (pickle.UnpicklingError, RuntimeError, ValueError, TypeError, EOFError) as error:
        raise LmprepError(
            f"model.pretrained: {path} is damaged, is not from torch.save, or cannot be read "
            "without running code; name the script's checkpoint, or a folder that holds a model"
        ) from error
    finally:
        torch.serialization.add_safe_globals(allowed)


def _script(family: str, path: Path) -> ModuleType:
    module = f"lmprep.models.{family}.script"
    if not (family.isidentifier() and find_spec(module)):
        raise LmprepError(
            f"model.pretrained: {path} is a file, and no script's checkpoint loads into the "
            f"{family} family; set model.family, or name a folder made by `lmprep export`"
        )
    return import_module(module)


def _our_name(name: str, renames: dict[str, str | None]) -> str | None:
    for pattern, ours in renames.items():
        if found := re.match(pattern, name):
            return None if ours is None else found.expand(ours) + name[found.end() :]
    return name


def _read(script: ModuleType, path: Path) -> tuple[StoredWeights, dict[str, Any]]:
    """The weights, renamed, and whatever the file says of the model's settings."""
    saved = _unpickled(path)
    saved = saved if isinstance(saved, dict) else {}
    state = saved.get("model", saved.get("model_state_dict", saved))
    stored = StoredWeights({}, {})
    for name, value in state.items() if isinstance(state, dict) else ():
        theirs = _WRAPPERS.sub("", str(name))
        if isinstance(value, Tensor) and (ours := _our_name(theirs, script.RENAMES)):
            stored.tensors[ours], stored.their_names[ours] = value, theirs
    config = saved.get("config")
    config = config.state if isinstance(config, _Inert) else config
    return stored, config if isinstance(config, dict) else {}


def _other_layout(family: str, path: Path, error: Exception) -> LmprepError:
    detail = f"nothing in it stands for {error}" if isinstance(error, KeyError) else error
    return LmprepError(
        f"model.pretrained: {path} is no checkpoint that the {family} family can take ({detail}); "
        "check the file, and model.family"
    )


def script_sizes(family: str, path: Path) -> dict[str, Any]:
    script = _script(family, path)
    stored, config = _read(script, path)
    try:
        return dict(script.sizes(stored.tensors, config))
    except (KeyError, ValueError, TypeError, ZeroDivisionError) as error:
        raise _other_layout(family, path, error) from None


def script_weights(family: str, path: Path) -> StoredWeights:
    script = _script(family, path)
    stored, _ = _read(script, path)
    try:
        return stored._replace(tensors=script.adjusted(stored.tensors))
    except (KeyError, ValueError, RuntimeError) as error:
        raise _other_layout(family, path, error) from None


def count_blocks(weights: Weights, list_name: str) -> int:
    return len({name.split(".")[1] for name in weights if name.startswith(f"{list_name}.")})


def without_tied_head(weights: Weights, head: str, embedding: str) -> Weights:
    """A tied weight may be stored under either name, or under both."""
    weights = dict(weights)
    stored = weights.pop(head, None)
    if stored is not None and not torch.equal(stored, weights.setdefault(embedding, stored)):
        raise LmprepError(
            f"model.pretrained: {head} differs from the embedding, and this family ties the "
            "two; name a model with a tied head"
        )
    return weights
