"""The page, as a real browser shows it."""

import os
import shutil

import pytest
from playwright.sync_api import sync_playwright

import lmprep
from tests.judge.helpers import quiz_rows, write_rows
from tests.shards.helpers import made_up_shards, make_shards
from tests.tools.conftest import ODD_NAME
from tests.train.helpers import train, write_recipe

COLOURS = ("#2f6fba", "#e08214")  # of the first two runs
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND"]


@pytest.fixture(scope="module")
def browser():
    program = shutil.which("chromium") or shutil.which("google-chrome")
    if not program and not os.environ.get("CI"):
        pytest.skip("needs chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program, args=OFFLINE)


@pytest.fixture
def show(browser, command, tmp_path):
    def open_report(path, width=1280):
        out, requests = tmp_path / "report.html", []
        command("report", *(path if isinstance(path, list) else [path]), "-o", out)
        page = browser.new_page(viewport={"width": width, "height": 800}, offline=True)
        page.on("request", lambda request: requests.append(request.url))
        page.goto(out.as_uri())
        assert requests == [out.as_uri()]
        assert page.evaluate("document.documentElement.scrollWidth") <= width
        return page

    return open_report


def rows(page, title):
    found = page.locator("figure", has=page.get_by_role("heading", name=title)).locator("tbody tr")
    return {cells[0]: cells[1:] for cells in (row.split("\t") for row in found.all_inner_texts())}


@pytest.mark.parametrize("width", [1280, 360])
def test_a_run(project, show, width):
    page, ledger = show(project / "run", width), lmprep.ledger(project / "run")
    assert page.locator("b, script, td i, svg i").count() == 0
    assert page.locator("svg").count() == 7
    assert {ODD_NAME, "$x^$ <i>"} <= set(page.locator("svg text").all_text_contents())
    for mark in ("rollback-13", "resume-16", "amendment-16"):
        assert page.locator(f"svg #{mark} path").count() == 2  # once in each loss chart
    seen = ledger["sources"][ODD_NAME]
    assert rows(page, "Tokens after 28 steps")[ODD_NAME][0] == f"{seen['sampled_tokens']:,}"
    loss = lmprep.evaluate(project / "run", windows=4)["sources"]["plain"]["loss"]
    assert float(rows(page, "Held-out results at step 28")["plain"][1]) == pytest.approx(
        loss, abs=1e-3
    )
    assert len(rows(page, "Hashes")[ODD_NAME][0]) >= 16
    overall = lmprep.evaluate(project / "run", windows=4)["overall"]["bits_per_byte"]
    assert float(page.locator("dd").first.inner_text()) == pytest.approx(overall, abs=1e-3)
    assert "train.steps = 28" in page.locator("pre").inner_text()
    assert str(project) not in page.content()


def test_several_runs(project, show, command, tmp_path):
    task = write_rows(tmp_path / "<i>quiz.jsonl", quiz_rows(4))
    recipe = write_recipe(tmp_path, project / "shards", eval={"tasks": [task.name]})
    small, wide = (train(recipe, tmp_path / f"<i>{w}", f"model.width={w}") for w in (32, 64))
    other = train(recipe, tmp_path / "other", f'eval.tasks=["{task}"]', "train.steps=2")
    page = show([small.folder, other.folder])
    assert "eval.tasks" in rows(page, "Where the recipes differ") and "jsonl" not in page.content()
    page = show([small.folder, wide.folder], 360)
    assert page.locator("b, script, td i, svg i").count() == 0
    assert rows(page, "Where the recipes differ")["model.width"] == ["32", "64"]
    bits = wide.task_results()[12]["<i>quiz"]["bits_per_byte"]
    assert rows(page, "Last logged bits per byte")["<i>64"] == [f"{bits:.4f}"]

    def lengths(title):
        chart = page.locator("figure", has=page.get_by_role("heading", name=title))
        lines = (chart.locator(f'path[style*="stroke: {c}"][clip-path]') for c in COLOURS)
        return [line.evaluate("line => line.getBBox().width") for line in lines]

    flops = [lmprep.ledger(run.folder)["flops"] for run in (small, wide)]
    for title, ratio in (("loss, by tokens", 1), ("loss, by FLOPs", flops[1] / flops[0])):
        first, second = lengths(title)
        assert second / first == pytest.approx(ratio, rel=0.01)
    assert rows(show(wide.folder), "Tasks at step 12")["<i>quiz"][0] == f"{bits:.4f}"
    mixed = command("report", small.folder, project / "corpus", fails=True)
    assert "only runs are laid over each other" in mixed.stderr


def test_a_recipe_with_many_sources(tmp_path, show):
    shards = made_up_shards(tmp_path / "shards", {f"s{n}": 10**6 * (n + 1) for n in range(40)})
    page = show(write_recipe(tmp_path, shards, train={"steps": 5000}), 360)
    assert len(rows(page, "Tokens after 5,000 steps")) == 41
    assert "(others)" in page.locator(".legend li").all_inner_texts()


def test_the_chart_draws_coverage_in_tokens(tmp_path, show):
    shards = make_shards(tmp_path / "shards", {"long": [f"{n:067}" for n in range(12)]})
    data = {"packing": "documents", "crop": "start"}
    page = show(write_recipe(tmp_path, shards, data=data, train={"epochs": 1}))
    chart = page.locator("figure", has=page.get_by_role("heading", name="Epochs and coverage"))
    epochs, coverage = (
        chart.locator(f'svg path[style*="fill: {colour}"]').evaluate("bar => bar.getBBox().width")
        for colour in ("#e08214", "#2f6fba")
    )
    assert coverage / epochs == pytest.approx(16 / 67, abs=0.001)  # every row, but of cut texts


def test_a_corpus_and_its_shards(project, show):
    documents = list(lmprep.documents(project / "shards", source=ODD_NAME, split="train"))
    page = show(project / "corpus", 360)
    assert rows(page, "Sizes")[ODD_NAME][0] == str(len(documents))
    assert rows(page, "Input rows")[ODD_NAME] == ["302", "1", "1", "300", "0"]
    page = show(project / "shards")
    size = sum(len(document["text"].encode()) for document in documents)
    tokens = sum(len(document["ids"]) for document in documents)
    assert rows(page, "Sizes")[ODD_NAME][1::2] == [f"{tokens:,}", f"{size / tokens:.2f}"]
    assert page.locator("svg").count() == 1


def test_damaged_shards_are_named(tmp_path, command):
    shards = make_shards(tmp_path / "shards", {"a": ["some text"]})
    (path,) = shards.rglob("*.bin")
    path.write_bytes(b"\x7f" * path.stat().st_size)
    said = command("report", shards, "-o", tmp_path / "page.html", fails=True).stderr
    assert "outside its vocabulary" in said


def test_only_an_earlier_report_is_replaced(project, command, tmp_path):
    out = tmp_path / "page.html"
    for _ in range(2):
        command("report", project / "corpus", "-o", out)
    out.write_text("mine")
    assert (
        "not an lmprep report"
        in command("report", project / "corpus", "-o", out, fails=True).stderr
    )
    assert out.read_text() == "mine"
