"""Numba settings, and the few machine operations that it lacks."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, njit, types
from numba.core import cgutils

Pointer = Any
MIX = -0x61C8864680B583EB  # 2**64 divided by the golden ratio: multiplying by it is a hash

# Nothing allocates, so reference counting (_nrt) would only cost time.
OPTIONS: dict[str, Any] = {"_nrt": False, "error_model": "numpy"}
_INNER: dict[str, Any] = OPTIONS | {"no_cfunc_wrapper": True, "no_cpython_wrapper": True}
inlined: Any = njit(forceinline=True, **_INNER)
compiled: Any = njit(**_INNER)
# For large functions with one caller: LLVM would optimise their whole call tree once more.
pasted: Any = njit(inline="always", **_INNER)
intrinsic: Any = extending.intrinsic
wide: Any = np.int64  # numba would compile a callee anew for each literal or narrower argument


@intrinsic
def load(typing: Any, pointer: Any, index: Any) -> Any:
    """The 8 bytes from `pointer[index]` on, the first of them lowest."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word = context.get_value_type(types.int64).as_pointer()
        return builder.load(builder.bitcast(builder.gep(args[0], [args[1]]), word), align=1)

    return types.int64(pointer, types.int64), generate


@intrinsic
def store(typing: Any, pointer: Any, index: Any, word: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), args[2].type.as_pointer())
        builder.store(args[2], address, align=1)

    return types.void(pointer, types.int64, types.int64), generate


@intrinsic
def prefetch(typing: Any, pointer: Any, index: Any) -> Any:
    """Start to bring `pointer[index]` from memory, without waiting for it."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        address = builder.bitcast(builder.gep(args[0], [args[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # to read; keep close; data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *flags])

    return types.void(pointer, types.int64), generate


@intrinsic
def trailing_zeros(typing: Any, word: Any) -> Any:
    """Of a word that is not 0."""

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        return builder.cttz(args[0], cgutils.true_bit)

    return types.int64(types.int64), generate


@inlined
def load_bytes(text: Pointer, start: int, count: int) -> int:
    """`load`, keeping at most `count` bytes. Two shifts, since one of 64 bits is undefined."""
    bits = 4 * max(0, min(count, 8))
    return load(text, start) & ~(-1 << bits << bits)
