"""The sweep's decisions, on a scripted clock; and on a GPU the real thing."""

import pytest
import torch

import tritonops as T
from tests.harness import DEVICE, assert_same_bits, randn
from tritonops.bench.timing import Timing
from tritonops.runtime import devices, tables
from tritonops.runtime.recording import Recorder
from tritonops.tuning import sweep


def settle(monkeypatch, times, **options):
    clock = iter(times)
    monkeypatch.setattr(sweep, "Timer", lambda: lambda calls: Timing(next(clock, 99), 0.001))
    with Recorder() as recorder:
        T.pad(randn(3, 5), (1, 1))
    tuner = sweep.Sweep(recorder.calls[0].tensors[0].device, **options)
    tuner.settle(recorder.calls[0])
    return tuner.trials


def recorded(table):
    return list(tables.entries(tables.read(table), devices.gpu_name(torch.device(DEVICE))).values())


def test_the_fastest_wins_and_is_not_swept_twice(table, monkeypatch):
    trials = settle(monkeypatch, [10, 12, 7, 8])
    assert [trial.verdict for trial in trials[:4]] == ["slower", "slower", "chosen", "slower"]
    assert recorded(table) == [trials[2].config]
    assert not settle(monkeypatch, []) and settle(monkeypatch, [], again=True)


def test_a_gain_within_noise_keeps_the_default(table, monkeypatch):
    trials = settle(monkeypatch, [10, 9.9])
    assert trials[0].default and recorded(table) == [trials[0].config]


def test_a_wrong_config_cannot_win(table, monkeypatch):
    rivals = sweep.Sweep._rivals

    def one_writes_nothing(self, call, choice):
        for number, (entry, plan) in enumerate(rivals(self, call, choice)):
            plan.steps *= number != 1
            yield entry, plan

    monkeypatch.setattr(sweep.Sweep, "_rivals", one_writes_nothing)
    trials = settle(monkeypatch, [10, 1, 8])
    assert trials[1].verdict == "wrong" and recorded(table) == [trials[2].config]


@pytest.mark.gpu
def test_tuning_a_model_within_a_budget_and_going_on(table, monkeypatch):
    monkeypatch.setenv("LOKY_MAX_CPU_COUNT", "3")
    model, x = torch.nn.Sequential(torch.nn.BatchNorm2d(3), torch.nn.ZeroPad2d(1)).cuda(), randn(4, 3, 30, 32)
    assert T.tune(model, x, budget=1e-9) == []
    assert sum(trial.verdict == "chosen" for trial in T.tune(model, x)) == len(recorded(table)) == 2
    assert T.tune(model, x) == [] and model[0].num_batches_tracked == 0 and model[0].weight.grad is None


@pytest.mark.gpu
def test_first_use_tunes_but_never_during_capture(table, monkeypatch):
    monkeypatch.setenv("TRITONOPS_TUNING", "first-use")
    x = randn(3, 5)
    kept = x.clone()
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        T.pad(x, (1, 1))
    assert not table.exists()
    assert_same_bits(T.pad(x, (2, 2)), torch.nn.functional.pad(kept, (2, 2)))
    assert len(recorded(table)) == 1 and torch.equal(x, kept)
