"""Call a kernel as machine code, which is compiled once and then kept on disk.

numba has a cache of its own, but takes 0.2 s to import before it can read it. This needs only LLVM.
"""

import ctypes
import functools
import os
import threading
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import llvmlite
import llvmlite.binding as llvm
import numpy as np
import xxhash

from lmprep.errors import LmprepError
from lmprep.progress import warn
from lmprep.storage.files import hash_file, hash_json, write_atomic

PADDING = 48  # spare elements after every text and id buffer, as kernels read and write ahead

# What compiled code depends on in an argument: a dtype, `int`, None, or a tuple's class and kinds.
Kind = Any

_SOURCE = Path(__file__).parent
_SYMBOL = "lmprep_kernel"
_SIGNATURE = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.POINTER(ctypes.c_int64))  # frees the GIL
_loading = threading.Lock()


def call(kernel: str, *arguments: Any) -> int:
    """Run `kernels.<kernel>` on contiguous arrays, integers, None and named tuples of those."""
    words: list[int] = []
    kind = _lay_out(arguments, words)
    with _loading:
        function, _ = _load(kernel, kind)
    return function((ctypes.c_int64 * len(words))(*words))


def _lay_out(value: Any, words: list[int]) -> Kind:
    if isinstance(value, tuple):
        return type(value), *(_lay_out(field, words) for field in value)
    if isinstance(value, np.ndarray):
        assert value.flags.c_contiguous
        words.append(value.ctypes.data)
        return value.dtype
    words.append(int(value or 0))
    return None if value is None else int


@functools.cache
def _processor() -> tuple[str, str, str]:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    try:
        features = llvm.get_host_cpu_features().flatten()
    except RuntimeError:  # LLVM cannot tell on some systems
        features = ""
    return llvm.get_process_triple(), llvm.get_host_cpu_name(), features


def _machine() -> Any:
    triple, name, features = _processor()
    target = llvm.Target.from_triple(triple)
    return target.create_target_machine(name, features, opt=3, jit=True)


@functools.cache
def _version() -> str:
    sources = [hash_file(path) for path in sorted(_SOURCE.rglob("*.py"))]
    return hash_json([sources, llvmlite.__version__, _processor()])


def _folders() -> list[Path]:
    """Where code is kept, in order of preference."""
    chosen = os.environ.get("NUMBA_CACHE_DIR")
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    usual = [_SOURCE / "__pycache__", Path(home, "lmprep")]
    return [Path(chosen, "lmprep"), *usual] if chosen else usual


def _read(name: str) -> bytes | None:
    """A file starts with the hash of its code, since running damaged code could do anything."""
    for folder in _folders():
        with suppress(OSError):
            stored = (folder / name).read_bytes()
            if stored[:16] == xxhash.xxh3_128_digest(stored[16:]):
                return stored[16:]
    return None


def _keep(name: str, code: bytes) -> None:
    for folder in _folders():
        with suppress(OSError, LmprepError):
            write_atomic(folder / name, xxhash.xxh3_128_digest(code) + code)
            return
    _warn_unkept("for want of a folder to keep it in; set NUMBA_CACHE_DIR to a writable one")


@functools.cache
def _warn_unkept(why: str) -> None:
    warn(f"compiling the encoder takes some seconds in every process, {why}")


def _object_code(compiled: Any) -> bytes | None:
    """None if the code needs numba's runtime, as it would to raise an exception."""
    module = llvm.parse_assembly(compiled.inspect_llvm())
    symbols = [*module.functions, *module.global_variables]
    if any(symbol.is_declaration and not symbol.name.startswith("llvm.") for symbol in symbols):
        return None
    module.get_function(compiled.native_name).name = _SYMBOL
    code: bytes = _machine().emit_object(module)
    return code


@functools.cache
def _load(kernel: str, kind: Kind) -> tuple[Callable[[Any], int], object]:
    """The function, and the owner of its memory."""
    name = f"{kernel}-{hash_json([_version(), repr(kind)])}.code"
    if (code := _read(name)) is None:
        from lmprep.tokenize.compiled.kernels.compiling import compile_kernel

        compiled = compile_kernel(kernel, kind)
        if (code := _object_code(compiled)) is None:
            _warn_unkept("as this numba makes code that cannot run without it; try another version")
            return _SIGNATURE(compiled.address), compiled
        _keep(name, code)
    engine = llvm.create_mcjit_compiler(llvm.parse_assembly(""), _machine())
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return _SIGNATURE(engine.get_function_address(_SYMBOL)), engine
