"""The progress lines, under a simulated clock."""

import types

from crafter_runs import progress


def test_expected_duration_counts_the_rollout_and_omits_the_first_minibatch(monkeypatch, capsys):
    clock = types.SimpleNamespace(now=1.0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    meter = progress.Progress(1000, 73_000)
    clock.now += 20
    for index in meter.track_update(range(80), first_step=1000, step_count=1000, count=80):
        clock.now += 1 if index else 3
    assert capsys.readouterr().err.splitlines()[:3] == [
        "1,000/73,000 steps",
        "Expected duration, as measured on this machine: 2.0 hours plus evaluations",  # 72 x (20 + 80) seconds
        "1,075/73,000 steps, 1:59:52 left, 10.0 steps/s",
    ]
    assert meter.rate == 1000 / 102


def test_log_file_gets_one_line_per_interval(monkeypatch, capsys):
    clock = types.SimpleNamespace(now=0)
    monkeypatch.setattr(progress, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    meter = progress.Progress(0, 100)
    for clock.now in range(1, 101):
        meter.advance_to(clock.now)
    assert capsys.readouterr().err.splitlines() == [f"{step}/100 steps" for step in (0, 30, 60, 90)]
