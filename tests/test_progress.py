from lmprep import progress


def test_a_log_gets_plain_lines_with_rate_and_eta(capsys, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr(progress.time, "monotonic", lambda: clock[0])
    with progress.progress("ingest", 100_000_000, "bytes") as advance:
        for _ in range(4):
            clock[0] += 5
            advance(10_000_000)
    assert capsys.readouterr().err.splitlines() == [
        "ingest: 20 MB of 100 MB, 2 MB/s, ETA 0:40",
        "ingest: 40 MB of 100 MB, 2 MB/s, ETA 0:30",
    ]


def test_control_characters_cannot_reach_the_terminal():
    assert progress.printable("中\x1b[2J\r\n") == "中\\x1b[2J\\r\n"
