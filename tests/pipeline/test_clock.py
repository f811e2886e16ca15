from pathlib import Path
from types import SimpleNamespace

from hf_lowres.pipeline import stage
from hf_lowres.pipeline.clock import Clock, EvaluationTimeBudget
from hf_lowres.pipeline.stage import Context


def test_evaluation_budget_follows_the_dev_speed_up_to_its_limit():
    budget = EvaluationTimeBudget(measured_seconds=4, unmeasured_sentence_count=1000, max_estimated_seconds=100)
    seconds_per_sentence = [0.02]
    assert budget.seconds == 4 + 5
    with budget.track_dev_speed(lambda: seconds_per_sentence[-1]):
        assert budget.seconds == 4 + 40
        seconds_per_sentence.append(1)
        assert budget.seconds == 4 + 100
        seconds_per_sentence.append(0.01)
    seconds_per_sentence.clear()
    assert budget.seconds == 4 + 20


def test_limit_time_charges_elapsed_time_fully_and_budget_growth_proportionally(monkeypatch):
    seconds = {"elapsed": 0, "reserved": 0}
    monkeypatch.setattr(stage, "time", SimpleNamespace(monotonic=lambda: seconds["elapsed"]))
    parent_context = Context(None, None, 0, {}, None, get_remaining_seconds=lambda: 100 - sum(seconds.values()))
    context = parent_context.limit_time(0.25)
    seconds["elapsed"] = 10
    assert context.get_remaining_seconds() == 15
    seconds["reserved"] = 20
    assert context.get_remaining_seconds() == 10


def test_clock_accumulates_time_across_restarts(monkeypatch):
    now = [100.0]
    monkeypatch.setattr("time.monotonic", lambda: now[0])
    clock = Clock(Path("clock.json"), start_time=90)
    with clock.save_periodically():
        assert clock.mark("stage") == 10
        now[0] += 20
    now[0] = 5000
    restarted_clock = Clock(Path("clock.json"), start_time=4999)
    assert restarted_clock.seconds == 31
    assert restarted_clock.mark("stage") == 10
