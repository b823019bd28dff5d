"""Text for `lmprep demo`, taken from the Python installation so that nothing is downloaded."""

import ast
import json
import sysconfig
from collections.abc import Iterator
from pathlib import Path

from lmprep.errors import LmprepError
from lmprep.storage.files import write_atomic

_MODULES = ("*.py", "asyncio/*.py", "email/*.py", "http/*.py", "logging/*.py", "unittest/*.py")
_SHORTEST_PROSE = 80  # characters


def _documents(node: ast.AST) -> Iterator[tuple[str, str]]:
    """(source, text) for each docstring, and for each function without its docstring."""
    if isinstance(node, ast.Module | ast.ClassDef | ast.FunctionDef):
        docstring = ast.get_docstring(node)
        if docstring and len(docstring) >= _SHORTEST_PROSE:
            yield "prose", docstring
        if docstring:
            del node.body[0]
        if not isinstance(node, ast.FunctionDef):
            for child in node.body:
                yield from _documents(child)
        elif node.body:
            yield "code", ast.unparse(node)


def write_demo_text(folder: Path) -> list[Path]:
    """One JSON Lines file for each of two sources: the standard library's code and its prose."""
    paths = {source: folder / f"{source}.jsonl" for source in ("code", "prose")}
    if missing := [source for source, path in paths.items() if not path.exists()]:
        library = Path(sysconfig.get_path("stdlib"))
        modules = [path for pattern in _MODULES for path in sorted(library.glob(pattern))]
        if not modules:
            raise LmprepError(f"{library} has no Python source; try `lmprep run FILE -o DIR`")
        documents = [pair for path in modules for pair in _documents(ast.parse(path.read_bytes()))]
        for wanted in missing:
            lines = (json.dumps({"text": text}) for source, text in documents if source == wanted)
            write_atomic(paths[wanted], "\n".join(lines) + "\n")
    return list(paths.values())
