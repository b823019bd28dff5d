"""The one error that users meet, and helpers that put the fix into its message."""

import difflib
import importlib
from collections.abc import Iterable, Sequence
from types import ModuleType


class LmprepError(Exception):
    """A fault that the user can correct. The message names the cause and the fix."""


def suggest(name: str, choices: Iterable[str]) -> str:
    """A clause to follow "unknown ...; " that offers the nearest choice, or lists them."""
    known = sorted(choices)
    if nearest := difflib.get_close_matches(name, known, n=1):
        return f"did you mean {nearest[0]!r}?"
    more = f" and {len(known) - 20} more" if len(known) > 20 else ""
    return f"choose from {', '.join(known[:20])}{more}" if known else "there are none"


def require(module: str, extra: str) -> ModuleType:
    """Import an optional package, or say how to install the extra that brings it."""
    try:
        return importlib.import_module(module)
    except ImportError as error:
        # The name `lmprep` on PyPI is an unrelated project, so never suggest the bare name.
        raise LmprepError(
            f"this needs the package {module!r} ({error}). In a clone of lmprep, run "
            f'`pip install ".[{extra}]"`, or use `pip install "lmprep[{extra}] @ git+URL"` '
            "with the repository's URL"
        ) from error


def listed(items: Sequence[str], most: int = 20) -> str:
    """A line for each of the first items, to follow a colon."""
    more = [f"and {len(items) - most:,} more"] if len(items) > most else []
    return "".join(f"\n  {item}" for item in [*items[:most], *more])
