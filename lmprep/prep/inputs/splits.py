"""Refuse inputs whose names say that some of them are not for training."""

import glob
import os
import re
import shlex
from collections.abc import Iterable, Mapping
from typing import NoReturn

from lmprep.errors import LmprepError
from lmprep.prep.corpus import Format
from lmprep.prep.file_names import find_splits
from lmprep.prep.inputs.listing import Listing
from lmprep.prep.readers.base import InputFile


def refuse_splits(source: str, listing: Listing, chosen: Mapping[str, Format]) -> None:
    """For the files of one PATH."""
    train, held_out = find_splits(chosen)
    if held_out:
        _refuse(source, {path: listing.files[path].shown for path in chosen}, train, held_out)


def refuse_bare_splits(bare: Mapping[str, InputFile], others: dict[str, Format]) -> None:
    """For all the PATHs without a NAME, as if they lay in one folder with the other inputs."""
    train, held_out = find_splits(others | {path: file.format for path, file in bare.items()})
    if held_out := [path for path in held_out if path in bare]:
        shown = {path: file.location.shown for path, file in bare.items()}
        _refuse("data", shown, [path for path in train if path in bare], held_out)


def _patterns(paths: list[str], others: Iterable[str]) -> list[str]:
    """PATHs that name `paths` and none of `others`: one glob if it can be done, else the files."""
    start = re.sub(r"\d+$", "", os.path.commonprefix(paths))  # noqa: RUF071 (by characters)
    if len(paths) < 2 or any(other.startswith(start) for other in others):
        return paths
    folder, slash, name = start.rpartition("/")
    return [f"{folder}{slash}{glob.escape(name)}*"]


def _refuse(source: str, shown: dict[str, str], train: list[str], held_out: list[str]) -> NoReturn:
    val = [path for path in held_out if re.search("val|dev", path.lower())] or held_out

    def arguments(name: str, paths: list[str], flag: str = "") -> str:
        others = [shown[path] for path in shown.keys() - set(paths)]
        patterns = _patterns([shown[path] for path in paths], others)
        words = [flag + shlex.quote(f"{name}={pattern}") for pattern in patterns[:4]]
        return " ".join(words + ["..."] * (len(patterns) > 4))

    command = f"lmprep ingest {arguments(source, train) or f'{source}=TRAINING_FILES'}"
    names = ", ".join(shown[path] for path in held_out[:3])
    raise LmprepError(
        f"{names}{' and more' if len(held_out) > 3 else ''}: named like a validation or test "
        "split, beside a train split, so lmprep does not know what to train on. Name each split:\n"
        f"  to hold it out:  {command} {arguments(source, val, '--val ')}\n"
        f"  to train on it:  {command} {arguments(f'{source}-extra', val)}\n"
        f"  to leave it out: {command}"
    )
