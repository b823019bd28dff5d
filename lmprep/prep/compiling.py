"""Functions that numba compiles once, and keeps on disk where it can."""

import pickle
from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba
import xxhash
from numba.core import caching, serialize

Function = TypeVar("Function", bound=Callable[..., Any])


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
