"""All that a run measures as it trains: held-out text, outside texts and tasks."""

from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING, Any, NamedTuple

from lmprep.curriculum.accounting.scores import HeldOutScores
from lmprep.curriculum.accounting.task_scores import TaskScores, task_score
from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.planning.eval_files import eval_files_of
from lmprep.curriculum.planning.overlap import trained_copies
from lmprep.errors import LmprepError
from lmprep.models.base import LanguageModel
from lmprep.progress import warn
from lmprep.train.devices.world import World
from lmprep.train.evaluation.continuations import ContinuationScorer
from lmprep.train.evaluation.held_out_loss import NamedTexts, Scorer
from lmprep.train.evaluation.tasks import EncodedTask
from lmprep.train.evaluation.texts import TextRows, encoded, untrained_text

if TYPE_CHECKING:
    from lmprep.prep.tasks.texts import OutsideText


class Measured(NamedTuple):
    held_out: HeldOutScores = {}  # outside texts too
    tasks: TaskScores = {}

    def logged(self) -> dict[str, Any]:
        """Its keys in a line of the logs."""
        parts = {"eval": self.held_out, "tasks": self.tasks}
        return {key: scores for key, scores in parts.items() if scores}


def outside_rows(
    curriculum: Curriculum, texts: "Iterable[OutsideText]", windows: int, world: World
) -> Iterator[tuple[str, TextRows]]:
    for name, documents in texts:
        whole = encoded(curriculum, documents)
        copies = trained_copies(whole, curriculum)
        if copies and world.leads:
            warn(
                f"{len(copies):,} of the {len(documents):,} documents of {name} are in the "
                "training data too, so they are left out of its score"
            )
        if rows := untrained_text(curriculum, whole, copies, windows):
            yield name, rows


def outside_scores(scorer: Scorer, curriculum: Curriculum, texts: NamedTexts) -> HeldOutScores:
    scores = scorer.scores(curriculum, texts)
    return {name: score | {"outside": True} for name, score in scores.items()}


class EvalFileScorer:
    """The texts and tasks of a recipe's `[eval]`, read and encoded once for a whole session."""

    def __init__(self, curriculum: Curriculum, world: World) -> None:
        self.curriculum, self.world = curriculum, world
        settings, files = curriculum.recipe.eval, eval_files_of(curriculum)
        if files.faults:
            raise LmprepError(files.faults[0])
        self.texts = list(outside_rows(curriculum, files.texts, settings.windows, world))
        self.tasks = [
            EncodedTask(t, curriculum, settings.shots, settings.limit) for t in files.tasks
        ]

    def measure(self, model: LanguageModel, rows_at_once: int) -> Measured:
        """Every rank must call it. The caller chooses evaluation mode and the precision."""
        if not (self.texts or self.tasks):
            return Measured()
        scorer = Scorer(model, self.world, rows_at_once)
        asker = ContinuationScorer.of(model, self.curriculum, self.world, rows_at_once)
        return Measured(
            outside_scores(scorer, self.curriculum, self.texts),
            {task.name: task_score(task.answers(asker)) for task in self.tasks},
        )
