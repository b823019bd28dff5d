"""From raw text to a trained language model, with an exact account of what it saw.

`__init__.pyi` lists the public API; the modules below are internal. Each name is imported on
first use, so `import lmprep` is instant and the data stages never load torch.
"""

import lazy_loader

__version__ = "0.1.0"

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
