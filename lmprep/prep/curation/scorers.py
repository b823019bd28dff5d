"""Scorers give each text a number: a fastText classifier, or a function of the user's."""

import functools
import importlib
import marshal
import math
import re
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path
from types import ModuleType
from typing import Any

import numpy as np
import pyarrow as pa

from lmprep.errors import LmprepError, require, suggest
from lmprep.storage.files import hash_file, hash_json

_MODEL = re.compile(r"(?P<path>.+?\.(?:bin|ftz))(?::(?P<label>.+))?", re.IGNORECASE)
_FUNCTION = re.compile(r"\w+(\.\w+)*:\w+(\.\w+)*")
_LABEL_PREFIX = "__label__"
_imported: dict[str, str] = {}  # by the path of a module: the hash of the code that is in memory


@dataclass(frozen=True)
class Scorer:
    name: str
    spec: str  # MODEL.bin:LABEL or module:function
    folder: Path  # where the command ran, which a relative path or a module is looked for in
    # So that what is loaded is never taken for something newer. A function may change at any time.
    changed_ns: int

    @classmethod
    def parse(cls, argument: str) -> "Scorer":
        """From NAME=SCORER."""
        name, _, spec = (part.strip() for part in argument.partition("="))
        if not name.isidentifier() or not (_MODEL.fullmatch(spec) or _FUNCTION.fullmatch(spec)):
            raise LmprepError(
                f"cannot read the scorer {argument!r}; write NAME=MODEL.bin:LABEL or "
                "NAME=module:function, with letters, digits and _ in NAME"
            )
        scorer = cls(name, spec, Path.cwd(), changed_ns=time.time_ns())
        if not (model := scorer._model()):
            return scorer
        if not model[0].is_file():
            raise scorer._error(f"there is no file {model[0]}")
        return replace(scorer, changed_ns=model[0].stat().st_mtime_ns)

    def check(self) -> None:
        """Load it, so that a fault shows before anything is written."""
        _loaded(self)

    def fingerprint(self) -> str:
        """It changes with the model's file, or the file of the function's module, or its code."""
        if model := self._model():
            return hash_json([hash_file(model[0]), model[1].removeprefix(_LABEL_PREFIX)])
        code = getattr(_loaded(self), "__code__", None)
        if file := getattr(sys.modules[self.spec.partition(":")[0]], "__file__", None):
            return hash_json([self.spec, hash_file(Path(file))])
        # Such as a notebook's. From its version 3 on, `marshal` varies with reference counts.
        return hash_json([self.spec, code and marshal.dumps(code.replace(co_filename=""), 2).hex()])

    def score(self, texts: pa.Array) -> pa.Array:
        """A float for each text; null where the scorer gave None or NaN."""
        if not len(texts):
            return pa.array([], pa.float64())
        function = _loaded(self)
        try:
            result = function(texts.to_pylist())
        except (Exception, SystemExit) as error:
            raise self._error(f"it failed with {type(error).__name__}: {error}") from error
        scores = self._numbers(result)
        if len(scores) != len(texts):
            raise self._error(
                f"it returned {len(scores):,} scores for {len(texts):,} texts; return one for each"
            )
        return pa.array(scores, pa.float64(), from_pandas=True)

    def _numbers(self, result: Any) -> np.ndarray:
        try:
            values = result.tolist() if hasattr(result, "tolist") else result
            if isinstance(values, str | bytes | dict | set):
                raise TypeError("the order of texts is needed")
            # Unlike float(), isnan refuses a string of digits.
            return np.array([math.nan if v is None or math.isnan(v) else float(v) for v in values])
        except Exception as error:  # a generator runs the user's code here
            raise self._error(
                f"it must return a list with one number for each text, but gave {result!r:.60} "
                f"({type(error).__name__}: {error})"
            ) from error

    def _model(self) -> tuple[Path, str] | None:
        match = _MODEL.fullmatch(self.spec)
        return match and (self.folder / Path(match["path"]).expanduser(), match["label"] or "")

    def _error(self, problem: str) -> LmprepError:
        return LmprepError(f"the scorer {self.name}={self.spec}: {problem}")


@functools.cache
def _loaded(scorer: Scorer) -> Callable[[list[str]], Any]:
    model = scorer._model()
    return _load_fasttext(scorer, *model) if model else _load_function(scorer)


def _import_as_saved(name: str) -> ModuleType:
    """A module that was edited since an earlier command of this process is run again."""
    importlib.invalidate_caches()
    module = importlib.import_module(name)
    if name != "__main__" and (file := getattr(module, "__file__", None)):
        saved = hash_file(Path(file))
        if _imported.get(file, saved) != saved:
            importlib.reload(module)
        _imported[file] = saved
    return module


def _load_function(scorer: Scorer) -> Callable[[list[str]], Any]:
    module, _, attribute = scorer.spec.partition(":")
    if str(scorer.folder) not in sys.path:
        sys.path.append(str(scorer.folder))  # last, so that no file there hides a library
    try:
        function: Any = _import_as_saved(module)
        function = functools.reduce(getattr, attribute.split("."), function)
    except (Exception, SystemExit) as error:
        raise scorer._error(
            f"it cannot be loaded ({type(error).__name__}: {error}). Name a function in a module "
            "that is installed or lies in the current folder, without .py"
        ) from error
    if not callable(function):
        raise scorer._error(f"{attribute} is not a function")
    return function


def _load_fasttext(scorer: Scorer, path: Path, label: str) -> Callable[[list[str]], Any]:
    fasttext = require("fasttext", extra="fasttext")
    try:
        model = fasttext.FastText._FastText(str(path))  # load_model prints a notice
    except (ValueError, RuntimeError, MemoryError) as error:
        raise scorer._error(f"it is not a fastText model ({error})") from error
    labels = {known.removeprefix(_LABEL_PREFIX): known for known in model.get_labels()}
    label = label.removeprefix(_LABEL_PREFIX)
    if label not in labels:
        problem = f"the model has no label {label!r}" if label else "add :LABEL to the model's path"
        raise scorer._error(f"{problem}; {suggest(label, labels)}")

    def probability(text: str) -> float:
        # A newline ends fastText's input. Its own `predict` fails with numpy 2 in some builds.
        found = model.f.predict(text.replace("\n", " ") + "\n", -1, 0.0, "strict")
        return min(next((chance for chance, name in found if name == labels[label]), 0.0), 1.0)

    return lambda texts: [probability(text) for text in texts]
