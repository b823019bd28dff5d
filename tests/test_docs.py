"""The README and the tutorial work as written, and the docs' links and lists are true."""

import random
import re
import shlex
import subprocess
from pathlib import Path

import pytest

import lmprep
from lmprep.tools.cli import COMMANDS
from tests.shards.helpers import random_texts, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def follow(page, command):
    """Run a page's code blocks in order. Returns the lmprep commands that ran."""
    ran = []
    for language, block in re.findall(r"(?ms)^```(\w+)\n(.*?)^```", page.read_text()):
        if language == "toml":
            Path("recipe.toml").write_text(block)
        elif language == "python":
            exec(block, {})
        elif language == "sh":
            for line in block.replace("\\\n", "").splitlines():
                program, *words = shlex.split(line, comments=True)
                if program == "lmprep":
                    command(*words)
                    ran.append(words[0])
                elif program == "make":  # this test is itself run by `make test`
                    subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True)
                else:
                    assert program in ("pip", "source")
    return ran


@pytest.fixture
def own_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("input.txt").write_text("\n".join(random_texts(300)))
    write_jsonl(Path("web.jsonl"), random_texts(3000, seed=1))
    chance = random.Random(0)
    for folder in ("books", "src"):
        Path(folder).mkdir()
    for number in range(3):
        Path(f"books/{number}.txt").write_text("\n".join(random_texts(300, seed=2 + number)))
        lines = (f"x{chance.randrange(99)} = f({chance.random()})\n" for _ in range(500))
        Path(f"src/module{number}.py").write_text("".join(lines))


def test_the_readme(own_files, command):
    assert "run" in follow(ROOT / "README.md", command)
    assert lmprep.audit("out/run")["steps"] > 0


def test_the_tutorial(own_files, command):
    assert {"ingest", "train", "trace", "export"} <= set(follow(ROOT / "docs/tutorial.md", command))
    assert lmprep.ledger("run")["steps"] == 60


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"(?ms)^```.*?^```|`[^`\n]*`", "", page.read_text())
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", prose):
        linked = page.parent / target if target else page
        assert linked.exists()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]


def test_every_page_command_and_function_is_listed():
    readme, listing = PAGES[0].read_text(), (ROOT / "docs/commands.md").read_text()
    assert [page.name for page in PAGES[1:] if f"(docs/{page.name})" not in readme] == []
    assert [name for name in [*COMMANDS, *lmprep.__all__] if f"{name}`" not in listing] == []
