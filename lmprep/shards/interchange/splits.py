"""Which split a token file's name states. A name that may or may not state one is refused."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from lmprep.errors import LmprepError
from lmprep.prep.file_names import SPLIT_WORD

_NUMBERS = re.compile(r"-\d+-of-\d+[^.]*|\d+")  # the Hub's names may go on with a hash
_UNAMBIGUOUS = ("train", "training", "val", "valid", "validation")
NAMED_SHARD = re.compile(r"(.+)_(train|val)(_\d+)?")  # llm.c's names, and those of our exports


class NamedSplit(NamedTuple):
    split: str  # "train", "val" or "test"
    twin: Path  # the same path with its training counterpart's name, if there is one


def is_split_word(name: str) -> bool:
    """Whether a name says too little to be a source's."""
    return name.lower() in (*_UNAMBIGUOUS, "dev", "eval", "test")


def _readings(path: Path) -> Iterator[tuple[str, str]]:
    """The split that each split word of a name means, with the pattern that the rest makes."""
    name = _NUMBERS.sub("", path.name.lower())
    for word in SPLIT_WORD.finditer(name):
        before, after = name[: word.start()], name[word.end() :]
        split = "train" if word[1] else "test" if "test" in word[0] else "val"
        yield split, re.sub(r"[-_. ]", "", f"{before}/{after}")


class SplitFinder:
    """For the files below `root`, the file or folder that the user named."""

    def __init__(self, root: Path) -> None:
        self._root = root
        self._training_names: dict[Path, dict[str, Path]] = {}

    def split_of(self, file: Path) -> NamedSplit:
        """The nearest name that states a split decides."""
        below = [path for path in (file, *file.parents) if path.is_relative_to(self._root)]
        for path in [*below, file.parent] if file == self._root else below:
            if stated := self._stated(path):
                return NamedSplit(stated.split, stated.twin / file.relative_to(path))
        for path in below[:-1] or below:
            if any(split != "train" for split, _ in _readings(path)):
                raise LmprepError(
                    f"{path} is named like held-out data, but no training split of the same name "
                    "lies beside it; give --split train or --split val. If the files differ in "
                    "that, import them one at a time into the same output"
                )
        return NamedSplit("train", file)

    def _stated(self, path: Path) -> NamedSplit | None:
        is_file = path.is_file()
        named = NAMED_SHARD.fullmatch(path.stem) if is_file else None
        alone = _NUMBERS.sub("", (path.stem if is_file else path.name).lower()).strip("-_. ")
        sure = named[2] if named else alone if alone in _UNAMBIGUOUS else None
        if sure in ("train", "training"):
            return NamedSplit("train", path)
        for split, pattern in _readings(path):
            if split != "train" and (twin := self._twins(path.parent).get(pattern)):
                return NamedSplit(split, twin)
        return NamedSplit("val", path) if sure else None

    def _twins(self, folder: Path) -> dict[str, Path]:
        if folder not in self._training_names:
            self._training_names[folder] = {
                pattern: path
                for path in sorted(folder.iterdir(), reverse=True)
                for split, pattern in _readings(path)
                if split == "train"
            }
        return self._training_names[folder]
