"""The README and the tutorial work as written, and the docs' links and lists are true."""

import random
import re
import shlex
import subprocess
from collections import Counter
from pathlib import Path

import pytest

import lmprep
from lmprep.errors import LmprepError
from lmprep.tools.cli import COMMANDS
from tests.prep.helpers import parquet
from tests.shards.helpers import made_up_shards, random_texts, write_jsonl

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
# The training tokens of the benchmark corpus, with a BPE tokenizer of 4,096 pieces.
BENCHMARK_TOKENS = {
    "chinese": 3_025_511,
    "code": 77_759_926,
    "dictionary": 15_777_055,
    "manuals": 12_992_657,
    "maths": 8_159_641,
    "translation": 392_358,
}


def readme_block(language):
    return re.search(rf"(?ms)^```{language}\n(.*?)^```", PAGES[0].read_text())[1]


def readme_ledger():
    return [line.split() for line in readme_block("text").splitlines()]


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
    scored = {"text": random_texts(600, seed=9), "score": [row % 6 for row in range(600)]}
    Path("scored.parquet").write_bytes(parquet(scored))
    chance = random.Random(0)
    for folder in ("books", "src"):
        Path(folder).mkdir()
    for number in range(3):
        Path(f"books/{number}.txt").write_text("\n".join(random_texts(300, seed=2 + number)))
        lines = (f"x{chance.randrange(99)} = f({chance.random()})\n" for _ in range(500))
        Path(f"src/module{number}.py").write_text("".join(lines))


@pytest.mark.slow
def test_the_readme(own_files, command):
    assert "run" in follow(ROOT / "README.md", command)
    assert lmprep.audit("out/run")["steps"] > 0
    assert command("ledger", "out/run").stdout.splitlines()[1].split() == readme_ledger()[1]


def test_the_readme_shows_the_ledger_of_its_recipe(tmp_path):
    made_up_shards(tmp_path / "shards", BENCHMARK_TOKENS)
    (tmp_path / "recipe.toml").write_text(readme_block("toml"))
    ledger = lmprep.plan(tmp_path / "recipe.toml")
    title, _, _, *rows, total = readme_ledger()
    assert f"{ledger['steps']:,}" in title
    assert total[1] == f"{ledger['tokens']:,}"
    for row, (name, seen) in zip(rows, ledger["sources"].items(), strict=True):
        tokens, share = seen["sampled_tokens"], seen["sampled_tokens"] / ledger["tokens"]
        assert row[:4] == [name, f"{tokens:,}", "0", f"{tokens:,}"]
        assert row[4:] == [f"{share:.1%}", f"{seen['epochs']:.4f}", f"{seen['coverage']:.2%}"]
    with pytest.raises(LmprepError, match="translation"):
        lmprep.plan(tmp_path / "recipe.toml", overrides=["data.sources.translation.max_epochs="])


@pytest.mark.slow
def test_the_tutorial(own_files, command):
    assert {"ingest", "train", "trace", "export"} <= set(follow(ROOT / "docs/tutorial.md", command))
    assert lmprep.ledger("run")["steps"] == 60

    # Row n of scored.parquet has the score n % 6.
    lines = [" ".join(line.split()) for line in command("ledger", "chosen-run").stdout.splitlines()]
    assert "source read where moved out moved in kept repaired" in lines
    assert {"edu 600 200 200 0 200 0", "edu-top 0 0 0 200 200 0"} <= set(lines)
    stored = Counter(document["source"] for document in lmprep.documents("chosen-shards"))
    assert stored == {"edu": 200, "edu-top": 200}
    last = [each for row in lmprep.trace_step("chosen-run", 8)["rows"] for each in row["documents"]]
    assert {(each["file"], each["row"] % 6 >= 4) for each in last} == {("edu/scored.parquet", True)}
    assert 8 in lmprep.trace_document("chosen-run", **last[0])["steps"]
    assert lmprep.trace_document("chosen-run", "edu/scored.parquet", 6) == {"steps": []}
    dropped = {each["row"]: each["reason"] for each in lmprep.documents("chosen", dropped=True)}
    assert dropped == {row: "where" for row in range(600) if row % 6 < 2}


@pytest.mark.slow
def test_the_experiment_with_a_planted_fact(tmp_path, monkeypatch, command):
    monkeypatch.chdir(tmp_path)
    assert {"find", "compare"} <= set(follow(ROOT / "docs/exposure.md", command))
    seen, unseen = (lmprep.find(run, "Zorbia")["matches"] for run in ("with", "without"))
    assert sorted(match["row"] for match in seen) == list(range(0, 600, 10))
    assert all(bool(match["steps"]) == (match["split"] == "train") for match in seen)
    assert not any(match["steps"] for match in unseen)
    runs = lmprep.compare(["with", "without"])["runs"]
    knows, guesses = (run["tasks"]["capital"]["bits_per_byte"] for run in runs)
    assert guesses > 3 * knows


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
