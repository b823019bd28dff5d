"""Reading a task's file. Every row must be a whole example."""

from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

from lmprep.errors import LmprepError
from lmprep.prep.file_names import FileName
from lmprep.prep.inputs.archives import unpacked
from lmprep.prep.inputs.choosing import select
from lmprep.prep.inputs.listing import list_path, split_argument
from lmprep.prep.readers.base import InputFile
from lmprep.prep.readers.fields import Fault, TextFields
from lmprep.prep.readers.registry import whole_records
from lmprep.prep.tasks.layouts import BadRowError, Question, question_of

_NO_OUTPUT = Path("/dev/null")


class Example(NamedTuple):
    row: int  # in the file, from 0, as `ingest` numbers rows
    place: str  # for messages: "line 5" or "row 4"
    question: Question
    strings: str  # all those of the record, joined as `--exclude` reads them


class Task(NamedTuple):
    name: str
    shown: str  # its path, for messages
    examples: list[Example]


def named_files(argument: str | Path) -> tuple[str, list[InputFile]]:
    """The name and the files of "[NAME=]PATH". Without NAME, it is the file's stem."""
    name, path = split_argument(str(argument))
    listing = list_path(path, _NO_OUTPUT)
    chosen = select(listing, list(listing.files), None)
    if not chosen:
        raise LmprepError(f"{listing.root} holds no file to read; check the path")
    stem = FileName.of(min(chosen)).stem if listing.is_file else listing.name
    files = [InputFile(p, listing.files[p], chosen[p], named=True) for p in sorted(chosen)]
    return name or stem or min(chosen), files


def _examples(file: InputFile) -> Iterator[Example]:
    for row, (place, record) in enumerate(whole_records(file)):
        if record is None and file.format == "text":
            continue
        try:
            if isinstance(record, Fault):
                raise BadRowError(record.detail)
            yield Example(row, place, question_of(record), str(TextFields([]).text_of(record)))
        except (BadRowError, UnicodeError) as error:
            raise LmprepError(f"{file.location.shown}, {place}: {error}") from None


def read_task(argument: str | Path) -> Task:
    """The task in "[NAME=]PATH": a file, or a folder or archive that holds just one."""
    name, found = named_files(argument)
    files = (member for file in found for member in unpacked(file, []))
    if (file := next(files, None)) is None:
        raise LmprepError(f"{found[0].location.shown} holds no file to read; check the path")
    task = Task(name, file.location.shown, list(_examples(file)))
    if other := next(files, None):
        raise LmprepError(
            f"a task is one file, but here are {task.shown} and {other.location.shown}; name each"
        )
    if not task.examples:
        raise LmprepError(f"{task.shown} holds no rows; check the path")
    return task


def read_tasks(arguments: Iterable[str | Path]) -> list[Task]:
    tasks: dict[str, Task] = {}
    for task in map(read_task, arguments):
        if (first := tasks.setdefault(task.name, task)) is not task:
            raise LmprepError(
                f"{first.shown} and {task.shown} would both be the task {task.name!r}; write "
                "NAME=PATH for one"
            )
    return list(tasks.values())
