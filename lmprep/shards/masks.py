"""Which tokens of a source are trained on: those of the assistant's turns.

A segment's `.masks.npy` file holds int64 [ranges, 2]: the first token of each trained range and the
one after its last, counted from the start of the segment.
"""

import io
from functools import cached_property
from pathlib import Path

import numpy as np

from lmprep.errors import LmprepError
from lmprep.shards.stretches import Stretches
from lmprep.storage.files import new_hash

MASKS_SUFFIX = ".masks.npy"


class Masks(Stretches):
    """The stretches that are trained on."""

    @classmethod
    def read(cls, path: Path, tokens: int) -> "Masks":
        try:
            edges = np.load(path).reshape(-1, 2).ravel()
        except (OSError, ValueError, EOFError) as error:
            raise LmprepError(f"cannot read {path} ({error}); restore or remake it") from None
        if (np.diff(edges, prepend=0, append=tokens) < 0).any():
            raise LmprepError(f"{path} disagrees with its manifest; restore or remake it")
        return cls(edges)

    def stored(self) -> bytes:
        np.save(content := io.BytesIO(), self.edges.reshape(-1, 2))
        return content.getvalue()

    @cached_property
    def identity(self) -> str:
        """The same however shards are cut, since no range runs from one document into the next."""
        digest = new_hash()
        digest.update(self.edges.tobytes())
        return str(digest.hexdigest())
