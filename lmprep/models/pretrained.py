"""Finds what `model.pretrained` names, and reads the sizes of its model.

That is an export, a folder or Hub model in transformers' layout, or a training script's own file.
Only the last needs torch.
"""

import re
from collections.abc import Callable
from pathlib import Path
from typing import Any

from lmprep.errors import LmprepError
from lmprep.storage.files import read_json
from lmprep.storage.hub import download_file

CONFIG_NAME = "config.json"

Sizes = dict[str, Any]  # keys of `[model]`

_HUB_NAME = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_FILE_SUFFIXES = (".pt", ".pth")


def local_path(pretrained: str, recipe_folder: Path) -> Path:
    return recipe_folder / Path(pretrained).expanduser()


def find_file(pretrained: str, recipe_folder: Path, name: str) -> Path | None:
    """A file of a folder or of a Hub model; None if it has no such file."""
    path = local_path(pretrained, recipe_folder)
    if path.exists():
        return path / name if (path / name).is_file() else None
    missing = f"model.pretrained: {path} is not a folder or a file"
    if not _HUB_NAME.fullmatch(pretrained) or path.suffix in _FILE_SUFFIXES:
        raise LmprepError(f"{missing}; name one, relative to the recipe, or a Hub model")
    return download_file(pretrained, name, not_local=missing, fix="check the name")


def find_config(pretrained: str, recipe_folder: Path) -> Path:
    if path := find_file(pretrained, recipe_folder, CONFIG_NAME):
        return path
    raise LmprepError(
        f"model.pretrained: found no {CONFIG_NAME} for {pretrained}; name a folder made by "
        "`lmprep export`, or a Hub model while the Hub is in reach. To start from a run, "
        "pass --from RUN --weights-only"
    )


def is_plain_export(config: dict[str, Any]) -> bool:
    """As against transformers' layout, which `export --format hf` has too."""
    return isinstance(config.get("model"), dict)


def pretrained_sizes(
    family: str,
    pretrained: str,
    recipe_folder: Path,
    published_sizes: Callable[[dict[str, Any], Path], Sizes],
) -> Sizes:
    """`published_sizes` reads the family's `config.json` in transformers' layout."""
    if (path := local_path(pretrained, recipe_folder)).is_file():
        from lmprep.models.script_checkpoints import script_sizes  # it loads torch

        return script_sizes(family, path)
    config = read_json(path := find_config(pretrained, recipe_folder))
    if not is_plain_export(config):
        return published_sizes(config, path)
    table = config["model"]
    if table.get("family") != family:
        raise LmprepError(
            f"model.family: {pretrained} holds a {table.get('family')} model, not a {family} one; "
            "name that family"
        )
    sizes = {key: value for key, value in table.items() if key not in ("family", "pretrained")}
    return sizes | {"vocab_size": table.get("vocab_size") or config.get("vocab_size")}
