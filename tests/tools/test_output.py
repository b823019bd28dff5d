import contextlib
import io

from hypothesis import given
from hypothesis import strategies as st

from lmprep.tools import output

words = st.from_regex(r"[!-~]{1,9}( [!-~]{1,5})?", fullmatch=True)
cells = words | st.integers() | st.sampled_from(["", "中文", "two\nlines", "wide" * 300])


def printed(function, *arguments):
    with contextlib.redirect_stdout(io.StringIO()) as stream:
        function(*arguments)
    return stream.getvalue()


@given(st.lists(words, min_size=1, max_size=4), st.just("") | words, st.data())
def test_a_table_in_a_log_looks_as_rich_would_print_it(headers, title, data):
    rows = data.draw(st.lists(st.lists(cells, min_size=1, max_size=len(headers)), max_size=3))
    table = headers, rows, title
    assert printed(output.print_table, *table) == printed(output._print_with_rich, *table)
