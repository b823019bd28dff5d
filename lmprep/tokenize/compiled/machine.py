"""The encoder's operations on whole machine words."""

from pathlib import Path
from typing import Any

import numpy as np
from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.cpython.unsafe import numbers

from lmprep.prep.compiling import inlined, kernels_of, unsigned, wide

_MIX = np.uint64(0x9E3779B97F4A7C15)  # 2**64 divided by the golden ratio

intrinsic: Any = extending.intrinsic
trailing_zeros: Any = numbers.trailing_zeros
kernel = kernels_of(Path(__file__).parent)


@inlined
def mixed(word: int) -> int:
    """A hash, best in its high bits. LLVM assumes that signed arithmetic never overflows."""
    return wide(unsigned(word) * _MIX)


@inlined
def without_lowest(bits: int) -> int:
    return bits & wide(unsigned(bits) - unsigned(1))


@inlined
def load(array: np.ndarray, index: int) -> int:
    """The 8 bytes from `array[index]` on, the first of them lowest. LLVM reads them at once."""
    word = 0
    for offset in range(8):
        word |= wide(array[unsigned(index + offset)]) << 8 * offset
    return word


@inlined
def load_bytes(array: np.ndarray, index: int, count: int) -> int:
    """`load`, keeping at most `count` bytes. Two shifts, since one of 64 bits is undefined."""
    bits = 4 * max(0, min(count, 8))
    return load(array, index) & ~(-1 << bits << bits)


@inlined
def hash_bytes(array: np.ndarray, index: int, count: int) -> int:
    total = 0
    for offset in range(0, count, 8):
        total = mixed(total ^ total >> 29 ^ load_bytes(array, index + offset, count - offset))
    return total


@inlined
def store(array: np.ndarray, index: int, word: int) -> None:
    for offset in range(8):
        array[unsigned(index + offset)] = word >> 8 * offset


@intrinsic
def prefetch(typing: Any, array: Any, index: Any) -> Any:
    """Hint that `array[index]` will soon be read. It reads nothing, so any index is safe.

    Without it, encoding takes about 1.4 times as long.
    """

    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        data = context.make_array(array)(context, builder, args[0]).data
        address = builder.bitcast(builder.gep(data, [args[1]]), cgutils.voidptr_t)
        flags = [cgutils.int32_t(flag) for flag in (0, 3, 1)]  # to read; keep close; data
        kind = ir.FunctionType(ir.VoidType(), [address.type, *[cgutils.int32_t] * 3])
        function = builder.module.declare_intrinsic("llvm.prefetch", [address.type], kind)
        builder.call(function, [address, *flags])

    return types.void(array, types.int64), generate
