"""From raw text to a trained language model, with an exact account of what it saw.

The names in `__all__` are the public API; the modules below are internal. Each is imported on
first use, so `import lmprep` is instant and the data stages never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lmprep.errors import LmprepError as LmprepError

if TYPE_CHECKING:
    from lmprep.curriculum.accounting.audit import audit as audit
    from lmprep.curriculum.accounting.balance import ledger as ledger
    from lmprep.curriculum.accounting.trace import trace_document as trace_document
    from lmprep.curriculum.accounting.trace import trace_step as trace_step
    from lmprep.curriculum.planning.prepare import plan as plan
    from lmprep.curriculum.starter.first_recipe import init_recipe as init_recipe
    from lmprep.curriculum.stream import open_stream as open_stream
    from lmprep.prep.ingest import ingest as ingest
    from lmprep.shards.interchange.exporting import export_shards as export_shards
    from lmprep.shards.interchange.importing import import_tokens as import_tokens
    from lmprep.shards.write.shard import shard as shard
    from lmprep.tokenize.training import train_tokenizer as train_tokenizer
    from lmprep.tools.folders import documents as documents
    from lmprep.tools.folders import verify as verify
    from lmprep.tools.pipeline import run as run
    from lmprep.tools.report.page import report as report
    from lmprep.train.evaluation.held_out_loss import evaluate as evaluate
    from lmprep.train.evaluation.sampling import sample as sample
    from lmprep.train.export.exporting import export_model as export_model
    from lmprep.train.training import train_model as train_model

__version__ = "0.1.0"

_MODULES = {
    "ingest": "prep.ingest",
    "train_tokenizer": "tokenize.training",
    "shard": "shards.write.shard",
    "import_tokens": "shards.interchange.importing",
    "export_shards": "shards.interchange.exporting",
    "init_recipe": "curriculum.starter.first_recipe",
    "plan": "curriculum.planning.prepare",
    "open_stream": "curriculum.stream",
    "ledger": "curriculum.accounting.balance",
    "audit": "curriculum.accounting.audit",
    "trace_step": "curriculum.accounting.trace",
    "trace_document": "curriculum.accounting.trace",
    "train_model": "train.training",
    "evaluate": "train.evaluation.held_out_loss",
    "sample": "train.evaluation.sampling",
    "export_model": "train.export.exporting",
    "documents": "tools.folders",
    "verify": "tools.folders",
    "report": "tools.report.page",
    "run": "tools.pipeline",
}

__all__ = ["LmprepError", *_MODULES]


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'lmprep' has no attribute {name!r}")
    return getattr(importlib.import_module(f"lmprep.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
