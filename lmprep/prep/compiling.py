"""Functions that numba compiles once, and keeps on disk where it can."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import numpy as np
import xxhash
from numba.core import caching, serialize

from lmprep.storage.files import hash_file, hash_json

Function = TypeVar("Function", bound=Callable[..., Any])

# A kernel allocates nothing, so reference counting (_nrt) would only cost time.
_OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy", "no_cfunc_wrapper": True}
# Python never calls the functions inside a kernel, and wrappers for them are slow to compile.
_INNER: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
inlined: Any = numba.njit(forceinline=True, **_INNER)
called: Any = numba.njit(**_INNER)
# For large functions with one caller: LLVM would optimise their whole call tree once more.
pasted: Any = numba.njit(inline="always", **_INNER)
wide: Any = np.int64  # numba would compile a callee anew for each literal or narrower argument
unsigned: Any = np.uint64  # as an index, it spares the test for one that counts from the end


class _CheckedCode(caching.CompileResultCacheImpl):
    """numba would run damaged machine code, so it is stored with a hash."""

    def reduce(self, code: Any) -> tuple[int, bytes]:
        content = serialize.dumps(super().reduce(code))
        return xxhash.xxh3_64_intdigest(content), content

    def rebuild(self, context: Any, stored: tuple[int, bytes]) -> Any:
        digest, content = stored
        if digest != xxhash.xxh3_64_intdigest(content):
            raise ValueError("damaged code")
        return super().rebuild(context, pickle.loads(content))


class _CheckedCache(caching.FunctionCache):
    """No fault in its files stops a run: the function is then compiled again."""

    _impl_class = _CheckedCode

    def __init__(self, function: Callable[..., Any], allocates: bool) -> None:
        super().__init__(function)
        self._allocates = allocates

    def load_overload(self, signature: Any, context: Any) -> Any:
        if self._allocates:  # other code runs without numba's runtime, which is slow to start
            context.refresh()
        try:
            return self._load_overload(signature, context)
        except Exception:  # a damaged pickle can raise any kind
            with suppress(OSError):
                self.flush()
            return None

    def save_overload(self, signature: Any, code: Any) -> None:
        with suppress(Exception):  # a full disk, or a damaged index that could not be replaced
            super().save_overload(signature, code)


def compiled(function: Function, **options: Any) -> Function:
    """`numba.njit(cache=True)`, which by itself fails when no folder can be written."""
    kernel: Any = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):
        kernel._cache = _CheckedCache(function, allocates=options.get("_nrt", True))
    return cast(Function, kernel)


def kernels_of(folder: Path) -> Callable[[Callable[..., Any]], Any]:
    """`compiled`, for the functions in `folder` that Python calls and that allocate nothing.

    numba's cache notices neither an edit to a callee in another file nor NUMBA_BOUNDSCHECK, so
    both go into the name under which the code is kept.
    """
    sources = [hash_file(path) for path in [Path(__file__), *sorted(folder.rglob("*.py"))]]
    version = hash_json([sources, numba.config.BOUNDSCHECK])[:12]  # type: ignore[attr-defined]

    def kernel(function: Callable[..., Any]) -> Any:
        function.__qualname__ += f"_{version}"
        return compiled(function, **_OPTIONS)

    return kernel
