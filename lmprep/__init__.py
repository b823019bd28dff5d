"""From raw text to a trained language model, with an exact account of what it saw.

`__init__.pyi` lists the public API; the modules below are internal. Each name is imported on
first use, so `import lmprep` is instant and the data stages never load torch.
"""

from inspect import isfunction
from typing import Any

import lazy_loader

__version__ = "0.1.0"

_load, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)


def __getattr__(name: str) -> Any:
    """Every public function checks its arguments, by being listed in the stub."""
    found = _load(name)
    if isfunction(found):
        from lmprep.arguments import checking_arguments

        found = globals()[name] = checking_arguments(found)
    return found
