import pytest

from lmprep.storage.stores import FileChange, open_store

SECRET = "dummy/s3cr3t"
EVERY_STORE = pytest.mark.parametrize("place", ["folder", "s3", "hf"], indirect=True)


def files_in(folder):
    paths = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lmprep-lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in paths}


def steps_in(files):
    return sorted(
        {int(path.split("/")[1][5:]) for path in files if path.startswith("checkpoints/")}
    )


def put_back(place, files, scratch):
    changes = [FileChange(path, None) for path in place.files().keys() - files.keys()]
    scratch.mkdir(exist_ok=True)
    for number, (path, content) in enumerate(files.items() - place.files().items()):
        (scratch / str(number)).write_bytes(content)
        changes.append(FileChange(path, scratch / str(number)))
    if changes:
        open_store(place.url).apply(changes)
