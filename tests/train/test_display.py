import io

from lmprep.train.monitor.display import Status, open_display


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_the_live_panel_fits_80_columns_and_shows_names_as_text(monkeypatch):
    from rich.text import Text

    names = ["[bold]<b>&_%\x1b[2J", "long " * 30, *(f"source-{n}" for n in range(9))]
    status = Status(
        step=1_234_567,
        total_steps=9_999_999,
        phase="a phase with a very long name indeed",
        loss=2.5,
        lr=0.000123,
        tokens=15 * 10**12,
        tokens_per_second=1.23e6,
        seconds_left=360_000,
        stats={"sparsity": 0.9},
        epochs={name: 4 - number / 4 for number, name in enumerate(names)},
        held_out={"source-0": {"loss": 3.25}},
    )
    terminal = Terminal()
    monkeypatch.setenv("COLUMNS", "80")
    monkeypatch.setenv("TERM", "xterm")
    monkeypatch.setattr("sys.stderr", terminal)
    with open_display() as show:
        show(status)
        shown = Text.from_ansi(terminal.getvalue()).plain
    assert max(map(len, shown.splitlines())) <= 80
    expected = ["1,234,567/9,999,999", "ETA 100:00:00", "loss 2.5000", "1.23M tokens/s", "4.000"]
    for words in [*expected, "sparsity 0.9", "3.250", r"[bold]<b>&_%\x1b[2J", "and 3 less used"]:
        assert words in shown
