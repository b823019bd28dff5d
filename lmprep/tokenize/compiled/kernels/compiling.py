"""From a kernel to LLVM code for a C function, `int64 f(int64 *words)`."""

import importlib
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
from numba import cfunc, from_dtype, types

from lmprep.tokenize.compiled.kernels.machine import OPTIONS, intrinsic
from lmprep.tokenize.compiled.native import Kind


def _numba_type(kind: Kind) -> Any:
    if isinstance(kind, tuple):
        record, *fields = kind
        return types.BaseTuple.from_types(list(map(_numba_type, fields)), record)
    if isinstance(kind, np.dtype):
        return types.CPointer(from_dtype(kind))
    return types.none if kind is None else types.int64


def _unpacker(whole: Any) -> Any:
    """Makes a value of the type `whole` from the words that `native.call` lays out."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        def take(kind: Any, places: Iterator[int]) -> Any:
            if hasattr(kind, "types"):  # a tuple
                fields = [take(field, places) for field in kind.types]
                return context.make_tuple(builder, kind, fields)
            place = context.get_constant(types.int64, next(places))
            word = builder.load(builder.gep(args[0], [place]))
            if kind == types.int64:
                return word
            return builder.inttoptr(word, context.get_value_type(kind))

        return take(whole, count())

    return intrinsic(lambda typing, words: (whole(words), generate))


def compile_kernel(name: str, kind: Kind) -> Any:
    """numba's `CFunc` for "module.function", with a tuple of arguments of this kind."""
    module, _, function = name.partition(".")
    kernel = getattr(importlib.import_module(f"{__package__}.{module}"), function)
    unpack = _unpacker(_numba_type(kind))

    def entry(words: Any) -> Any:
        return kernel(*unpack(words))

    signature = types.int64(types.CPointer(types.int64))
    return cfunc(signature, **OPTIONS)(entry)
