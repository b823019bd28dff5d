"""The tasks and outside texts that a recipe's `[eval]` names."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple, TypeVar

from lmprep.curriculum.order.curriculum import Curriculum
from lmprep.curriculum.recipe.training_settings import EvalSettings
from lmprep.errors import LmprepError

if TYPE_CHECKING:
    from lmprep.prep.tasks.files import Task
    from lmprep.prep.tasks.texts import OutsideText

Named = TypeVar("Named", "Task", "OutsideText")


class EvalFiles(NamedTuple):
    tasks: "list[Task]"
    texts: "list[OutsideText]"
    faults: list[str]  # of the entries that are missing above; each starts with its key


def _beside(entry: str, folder: Path) -> str:
    """An entry is "[NAME=]PATH", and PATH is relative to the recipe."""
    name, equals, path = entry.partition("=")
    if not equals or "/" in name or (folder / entry).exists():
        name, equals, path = "", "", entry
    if "://" in path:
        raise LmprepError("a run must find the same file at each resume; download it first")
    return f"{name}{equals}{folder / Path(path).expanduser()}"


def read_eval_files(settings: EvalSettings, folder: Path, sources: Iterable[str]) -> EvalFiles:
    """`folder` is the recipe's. Sources, texts and tasks share one set of names."""
    if not (settings.tasks or settings.texts):
        return EvalFiles([], [], [])
    # These load pyarrow and every reader, which planning otherwise does without.
    from lmprep.prep.tasks.files import read_task
    from lmprep.prep.tasks.prompts import check_shots
    from lmprep.prep.tasks.texts import read_text

    taken, faults = dict.fromkeys(sources, "a source"), list[str]()

    def read_all(key: str, entries: Sequence[str], read: Callable[[str], Named]) -> list[Named]:
        found = []
        for number, entry in enumerate(entries):
            try:
                item = read(_beside(entry, folder))
                if item.name in taken:
                    raise LmprepError(
                        f'{item.name!r} is the name of {taken[item.name]}; write "NAME={entry}"'
                    )
            except LmprepError as error:
                faults.append(f"eval.{key}[{number}]: {error}")
            else:
                taken[item.name] = f"eval.{key}[{number}]"
                found.append(item)
        return found

    def read_with_shots(argument: str) -> "Task":
        check_shots(task := read_task(argument), settings.shots)
        return task

    texts = read_all("texts", settings.texts, read_text)
    return EvalFiles(read_all("tasks", settings.tasks, read_with_shots), texts, faults)


def eval_files_of(curriculum: Curriculum) -> EvalFiles:
    settings, sources = curriculum.recipe.eval, curriculum.plan.sources
    return read_eval_files(settings, curriculum.recipe_folder, sources)


def eval_faults(
    settings: EvalSettings, folder: Path, sources: Iterable[str], *, has_tokenizer: bool
) -> list[str]:
    faults = read_eval_files(settings, folder, sources).faults
    if (settings.tasks or settings.texts) and not has_tokenizer:
        faults.append(
            f"eval.{'tasks' if settings.tasks else 'texts'}: the shards were imported without a "
            "tokenizer, so no text can be scored; import them with --tokenizer"
        )
    if settings.texts and not settings.windows:
        faults.append("eval.texts: eval.windows = 0 scores none of them; raise it")
    return faults
