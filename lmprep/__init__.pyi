from .curriculum.accounting.audit import audit as audit
from .curriculum.accounting.balance import ledger as ledger
from .curriculum.accounting.trace import trace_document as trace_document
from .curriculum.accounting.trace import trace_step as trace_step
from .curriculum.planning.prepare import plan as plan
from .curriculum.starter.first_recipe import init_recipe as init_recipe
from .curriculum.stream import open_stream as open_stream
from .errors import LmprepError as LmprepError
from .judge.evaluating import evaluate as evaluate
from .judge.exposure.finding import find as find
from .prep.curate import curate as curate
from .prep.ingest import ingest as ingest
from .prep.stats import stats as stats
from .shards.interchange.exporting import export_shards as export_shards
from .shards.interchange.importing import import_tokens as import_tokens
from .shards.write.shard import shard as shard
from .tokenize.training import train_tokenizer as train_tokenizer
from .tools.inspection import documents as documents
from .tools.inspection import verify as verify
from .tools.pipeline import run as run
from .tools.report.page import report as report
from .train.evaluation.sampling import sample as sample
from .train.export.exporting import export_model as export_model
from .train.export.loading import load_model as load_model
from .train.training import train_model as train_model

__version__: str
