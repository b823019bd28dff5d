"""From raw text to a trained language model, with an exact account of what it saw.

The names in `__all__` are the public API; the modules below are internal. Each is imported on
first use, so `import lmprep` is instant and the data stages never load torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

from lmprep.errors import LmprepError as LmprepError

if TYPE_CHECKING:
    from lmprep.curriculum.accounts import ledger as ledger
    from lmprep.curriculum.audit import audit as audit
    from lmprep.curriculum.planning import plan as plan
    from lmprep.curriculum.starter import init_recipe as init_recipe
    from lmprep.curriculum.stream import open_stream as open_stream
    from lmprep.curriculum.trace import trace_document as trace_document
    from lmprep.curriculum.trace import trace_step as trace_step
    from lmprep.prep.ingest import ingest as ingest
    from lmprep.shards.exporting import export_shards as export_shards
    from lmprep.shards.importing import import_tokens as import_tokens
    from lmprep.shards.writing import shard as shard
    from lmprep.tokenize.training import train_tokenizer as train_tokenizer
    from lmprep.tools.folders import documents as documents
    from lmprep.tools.folders import verify as verify
    from lmprep.tools.pipeline import run as run
    from lmprep.tools.report.page import report as report
    from lmprep.train.evaluation import evaluate as evaluate
    from lmprep.train.exporting import export_model as export_model
    from lmprep.train.running import train_model as train_model
    from lmprep.train.sampling import sample as sample

__version__ = "0.1.0"

_MODULES = {
    "ingest": "prep.ingest",
    "train_tokenizer": "tokenize.training",
    "shard": "shards.writing",
    "import_tokens": "shards.importing",
    "export_shards": "shards.exporting",
    "init_recipe": "curriculum.starter",
    "plan": "curriculum.planning",
    "open_stream": "curriculum.stream",
    "ledger": "curriculum.accounts",
    "audit": "curriculum.audit",
    "trace_step": "curriculum.trace",
    "trace_document": "curriculum.trace",
    "train_model": "train.running",
    "evaluate": "train.evaluation",
    "sample": "train.sampling",
    "export_model": "train.exporting",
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
