"""Training to a budget of time, on a clock that only the steps move."""

import re

import pytest
from workspace import slender, start_trainer

from nnunetv2_slender.trainers import nnUNetTrainerCMR, schedules

SMALL = "--width 2 --depth 3 --patch-size 16 16 --batch-size 2 --seed 0"


class Clock:
    """A training step takes `step` seconds, a validation step half of that, and an epoch's end one second."""

    def __init__(self, monkeypatch, step):
        self.now, self.steps, self.stop_at = 0.0, [], None
        monkeypatch.setattr(schedules, "monotonic", lambda: self.now)
        monkeypatch.setattr(nnUNetTrainerCMR, "save_every_seconds", 0)
        for name, seconds in (("train_step", step), ("validation_step", step / 2), ("on_epoch_end", 1)):
            monkeypatch.setattr(nnUNetTrainerCMR, name, self.taking(getattr(nnUNetTrainerCMR, name), seconds))

    def taking(self, method, seconds):
        def slow(trainer, *arguments):
            if self.stop_at is not None and self.now > self.stop_at:
                raise KeyboardInterrupt
            result = method(trainer, *arguments)
            self.now += seconds if self.now else 5  # The first step compiles.
            if method.__name__ == "train_step":
                rate, beta = trainer.optimizer.param_groups[0]["lr"], trainer.loss.beta.item()
                self.steps.append((self.now, rate, beta))
            return result

        return slow


def train(resume=False):
    start_trainer(resume=resume).run_training()


def test_the_whole_schedule_fits_the_minutes(phantoms, monkeypatch, capsys):
    step = 1.7
    slender(f"plan 1 --name test {SMALL} --minutes 1 --warmup 0.3")
    assert "Schedule: 5 epochs in 1 minutes" in capsys.readouterr().out
    clock = Clock(monkeypatch, step)
    train()

    assert 60 - step - 1 <= clock.now <= 61
    assert sum(map(int, re.findall(r"Steps: (\d+)", capsys.readouterr().out))) == len(clock.steps)
    times, rates, betas = zip(*clock.steps, strict=True)
    assert max(rates[:3]) < 0.001
    assert times[rates.index(max(rates))] == pytest.approx(5 + 0.3 * 60, abs=3 * step)
    assert rates[-1] == pytest.approx(0.01 * 0.2**0.9)
    assert betas[0] < 0.003
    assert betas[-1] > 0.28


def test_muons_rate_follows_the_clock_down_to_zero(phantoms, monkeypatch):
    slender(f"plan 1 --name test {SMALL} --minutes 1 --epochs 2 --optimizer muon")
    clock = Clock(monkeypatch, 2)
    train()
    for end, rate, _ in clock.steps[1:]:
        assert rate == pytest.approx(0.01 * (1 - (end - 2) / 60) ** 0.9)


def test_a_resumed_training_takes_only_the_minutes_that_are_left(phantoms, monkeypatch):
    slender(f"plan 1 --name test {SMALL} --minutes 1 --epochs 4")
    clock = Clock(monkeypatch, 2)
    clock.stop_at = 36  # in the third epoch
    with pytest.raises(KeyboardInterrupt):
        train()

    settings = phantoms.plans("test")["slender"]
    for change in ({"epochs": 8}, {"minutes": 2}):
        phantoms.edit("test", slender=settings | change)
        with pytest.raises(SystemExit, match=f"differ in {next(iter(change))}"):
            train(resume=True)
    phantoms.edit("test", slender=settings)
    clock.now, clock.stop_at = 5000, None
    train(resume=True)
    assert clock.now - 5000 == pytest.approx(30, abs=3)


@pytest.mark.parametrize(("step_seconds", "is_undertrained"), [(12, True), (4, False)])
def test_training_with_too_few_steps_warns(phantoms, monkeypatch, capsys, step_seconds, is_undertrained):
    slender(f"plan 1 --name test {SMALL} --minutes 1 --epochs 1")
    monkeypatch.setattr("nnunetv2_slender.workspace.training_logs.MIN_STEP_COUNT", 10)
    clock = Clock(monkeypatch, step_seconds)
    train()
    warnings = re.findall(r"WARNING: The model is undertrained: it got (\d+) steps", capsys.readouterr().out)
    assert warnings == ([str(len(clock.steps))] if is_undertrained else [])


def test_minutes_and_iterations_take_each_others_place(phantoms):
    def planned(name, options):
        slender(f"plan 1 --name {name} {options}")
        return [phantoms.plans(name)["slender"][key] for key in ("minutes", "epochs")]

    assert planned("long", "--epochs 700") == [None, 700]
    assert planned("timed", "--base long --minutes 30") == [30, 22]
    assert planned("wide", "--base timed --width 8") == [30, 22]
    assert planned("counted", "--base timed --iterations 10") == [None, 22]
    for options, message in (
        ("--minutes 5 --iterations 9", "or --iterations"),
        ("--minutes 0", "cannot be 0"),
    ):
        with pytest.raises(SystemExit, match=message):
            planned("bad", options)
