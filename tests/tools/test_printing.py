import contextlib
import io

from hypothesis import given
from hypothesis import strategies as st

from lmprep.tools.commands.printing import print_table
from tests.shards.helpers import write_jsonl

markup = st.sampled_from(["[bold]a[/bold]", "[/]", ":smile:", "[link=x]y", "a\\[b]", "中文"])
words = st.from_regex(r"[!-~]{1,9}", fullmatch=True) | markup


def printed(*table):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        print_table(*table)
    return stream.getvalue().splitlines()


def test_names_go_left_and_figures_right():
    assert printed(["source", "tokens"], [["web", 1234567], ["中文", 8]], "Seen") == [
        "Seen",
        "source     tokens",
        "─────────────────",
        "web     1,234,567",
        "中文            8",
    ]


@given(words, st.lists(st.lists(words, min_size=3, max_size=3), min_size=1, max_size=4))
def test_every_cell_comes_out_as_it_went_in(title, lines):
    shown_title, head, _, *rows = printed(lines[0], lines[1:], title)
    assert (shown_title, [line.split() for line in [head, *rows]]) == (title, lines)


def test_control_codes_are_spelled_out():
    title, head, _, row = printed(["\x1b[2J"], [["a\rb\x9b"]], "\x07")
    assert (title, head.strip(), row.strip()) == (r"\x07", r"\x1b[2J", r"a\rb\x9b")


def test_after_an_append_the_next_command_keeps_the_tokenizer(tmp_path, command):
    def hint(name):
        write_jsonl(tmp_path / "raw" / name, [f"the text of {name}"])
        done = command("ingest", tmp_path / "raw", "-o", tmp_path / "corpus", "--workers", 1)
        return done.stderr.splitlines()[-1]

    assert hint("0.jsonl").startswith("Next: lmprep tokenize")
    assert hint("1.jsonl").startswith("Next: lmprep shard")
