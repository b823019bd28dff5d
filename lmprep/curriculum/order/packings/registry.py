"""The packings, by the names that `data.packing` takes."""

from lmprep.curriculum.order.packings.base import Packing
from lmprep.curriculum.order.packings.bestfit import BestFitPacking
from lmprep.curriculum.order.packings.documents import DocumentPacking
from lmprep.curriculum.order.packings.windows import StreamPacking, WindowPacking

PACKINGS: dict[str, type[Packing]] = {
    "windows": WindowPacking,
    "documents": DocumentPacking,
    "streams": StreamPacking,
    "bestfit": BestFitPacking,
}
