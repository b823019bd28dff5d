"""Functions that numba compiles once, and keeps on disk where it can."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any, TypeVar, cast

import numba

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function, **options: Any) -> Function:
    """`numba.njit(cache=True)`, which by itself fails when no folder can be written."""
    kernel: Any = numba.njit(nogil=True, **options)(function)
    with suppress(RuntimeError):
        kernel.enable_caching()
    return cast(Function, kernel)
