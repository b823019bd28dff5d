import json
import re
import shutil
from html import escape

from markdown_it import MarkdownIt

from lmprep.tables import Table, latex
from tests.tools.conftest import ODD_NAME


def test_markdown_renders_to_the_ledgers_figures_with_names_as_text(project, command):
    ledger = json.loads(command("ledger", project / "run", "--json").stdout)
    text = command("ledger", project / "run", "--format", "markdown").stdout
    html = MarkdownIt().enable("table").render(text)
    rows = [re.findall(r"<td[^>]*>(.*)</td>", row) for row in html.split("<tr>")]
    seen = ledger["sources"][ODD_NAME]
    figures = [f"{seen[key]:,}" for key in ("sampled_tokens", "skipped_tokens")]
    assert seen["skipped_tokens"] > 0 and [escape(ODD_NAME), *figures] in [r[:3] for r in rows]
    assert [escape(ODD_NAME), "302", "1", "1", "300", "0"] in rows
    assert "Amendments" in html and "<b>" not in html and "<i>" not in html


def test_latex_escapes_every_special_character(project, command):
    text = command("ledger", project / "run", "--format", "latex").stdout
    assert r"\textless{}b\textgreater{}\&\_\% & " in text
    assert not re.search(r"(?<!\\)[%_$^<>]", text)
    assert r"{[}a]\textbackslash{}\{\#\} & 1,000 \\" in latex(Table("ab", [["[a]\\{#}", 1000]]))


def test_the_terminal_table_and_an_earlier_step(project, command):
    shown = command("ledger", project / "run", "--step", 4).stdout
    assert re.search(rf"{ODD_NAME} +288 +0 +288 +75.0%", shown)
    assert "up to step 28" in command("ledger", project / "run", "--step", 29, fails=True).stderr


def test_a_run_without_its_shards_still_has_a_ledger(project, command, tmp_path):
    shown = command("ledger", shutil.copytree(project / "run", tmp_path / "run"))
    assert "after 28 steps" in shown.stdout and "left out" in shown.stderr
