"""`bestfit` packing: whole documents side by side, so that little of a row is padding."""

import numpy as np

from lmprep.curriculum.order.packings.base import RowSpans, SourceCut
from lmprep.curriculum.order.packings.documents import WholeDocumentPacking, before_tail_documents
from lmprep.curriculum.order.packings.row_table import RowTable, open_row_table
from lmprep.curriculum.order.plan import Pin
from lmprep.curriculum.recipe.settings import DataSettings
from lmprep.errors import LmprepError
from lmprep.shards.reader import TokenSequence
from lmprep.shards.stretches import Stretches


class BestFitPacking(WholeDocumentPacking[RowTable]):
    UNIT = "rows"
    SEPARATES = True

    @classmethod
    def cut(cls, train: TokenSequence, val: TokenSequence, data: DataSettings) -> SourceCut:
        kept = before_tail_documents(train, val, data)
        table = open_row_table(train, kept, data.seq_len)
        return SourceCut(
            tail_tokens=train.tokens - kept,
            windows=len(table),
            available_tokens=table.manifest.targets,
            edge_tokens=kept - table.manifest.targets,  # the first of each document
            rows_hash=table.hash,
        )

    @classmethod
    def why_empty(cls, pin: Pin, data: DataSettings) -> str:
        return "has no document of 2 tokens or more; add some text"

    def spans(self, source: str, windows: np.ndarray, samples: np.ndarray) -> RowSpans:
        return self.rows(source).spans(windows)

    def windows_over(self, source: str, wanted: Stretches) -> np.ndarray:
        return self.rows(source).rows_over(wanted)

    def open_rows(self, pin: Pin) -> RowTable:
        table = open_row_table(self.sequence(pin.name), pin.tail_start, self.plan.seq_len)
        if table.hash != pin.rows_hash:
            raise LmprepError(
                f"the rows of {pin.name!r} in {table.folder} are not those that this run began "
                "with; delete that folder, and use the lmprep that began the run"
            )
        return table
