"""Tests of recipes/benchmark.py and of its audio degradations."""

import csv
import importlib
import itertools
import shutil
import sys

import numpy as np
import pytest
import soundfile
from conftest import ROOT, SYNTHETIC
from workload import reduce_workload

from cpc_audio import DataError

LABELS = SYNTHETIC / "alignments"
CLIP_NAMES = (
    "fsdd/{label}_{speaker}_{take}",
    "speech_commands/{label}/{speaker}_nohash_{take}",
    "RAVDESS/03-01-0{label}-01-01-0{take}-0{speaker}",
    "noise/{label}",
)


@pytest.fixture
def import_recipe(monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    return importlib.import_module


@pytest.fixture
def run_benchmark(import_recipe, tmp_path, monkeypatch):
    """Write tiny datasets, and return a function that runs the recipe and returns its CSV rows."""
    data = tmp_path / "data"
    for subset, speaker in ("dev-clean", "101"), ("dev-clean", "102"), ("train-clean-5", "201"):
        source, directory = SYNTHETIC / "audio" / speaker / "1", data / "LibriSpeech" / subset
        directory.mkdir(parents=True, exist_ok=True)
        for path in [*sorted(source.glob("*.opus"))[:3], *source.glob("*.txt")]:
            shutil.copy(path, directory)
    noise = np.random.default_rng(0).normal(0, 0.01, 3200)
    for name, label, speaker, take in itertools.product(CLIP_NAMES, (1, 6), (1, 2), range(3)):
        path = data / f"{name.format(label=label, speaker=speaker, take=take)}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        tone = 0.3 * np.sin(np.arange(3200) * (label / 5 + (3 * speaker + take) / 1000))
        soundfile.write(path, tone + noise, 16_000)
    reduce_workload(monkeypatch)
    monkeypatch.setattr(import_recipe("benchmark_tasks"), "CTC_STEP_COUNT", 2)
    monkeypatch.setattr(import_recipe("benchmark_tasks"), "CLASSIFIER_STEP_COUNT", 10)

    def run(*arguments):
        arguments = *arguments, "--data", data, "--out", tmp_path / "out", "--device", "cpu"
        monkeypatch.setattr(sys, "argv", ["benchmark", *map(str, arguments)])
        import_recipe("benchmark").main()
        lines = (tmp_path / "out/benchmark.csv").read_text("utf-8-sig").splitlines()
        return list(csv.reader(lines))

    return run


def compute_decibels(samples):
    return 10 * np.log10(np.mean(np.square(samples)))


@pytest.mark.parametrize("source_count", [1, 5])
def test_added_noise_has_snr_of_10_db(import_recipe, source_count):
    rng = np.random.default_rng(0)
    speech, noises = rng.normal(size=900), [np.r_[np.zeros(9000), rng.normal(size=50)]]
    noisy = import_recipe("harsh").add_noise(speech, noises, rng, source_count)
    assert compute_decibels(speech) - compute_decibels(noisy - speech) == pytest.approx(10)


def test_reverberation_has_rt60_of_half_a_second_and_no_delay(import_recipe):
    impulse = np.eye(1, 16_000, 100)[0]
    response = import_recipe("harsh").add_reverberation(impulse, np.random.default_rng(0))
    assert abs(response).argmax() == 100
    decay = compute_decibels(response[1000:2600]) - compute_decibels(response[5000:6600])
    assert decay == pytest.approx(30, abs=1)


def test_telephone_keeps_only_its_passband_without_delay(import_recipe):
    low, inside, high = np.sin(2 * np.pi * np.outer([100, 1100, 5000], np.arange(4001) / 16_000))
    output = import_recipe("harsh").simulate_telephone(low + inside + high)
    assert -50 < compute_decibels((output - inside)[500:-500]) - compute_decibels(inside) < -30


def test_requested_task_without_its_dataset_is_rejected(run_benchmark):
    with pytest.raises(DataError, match=r"Cannot score abx: .* Give --labels"):
        run_benchmark("mfcc", "--tasks", "abx")


def test_benchmark_scores_all_tasks_and_recomputes_only_changed_data(
    run_benchmark, import_recipe, tmp_path, monkeypatch
):
    table = dict(run_benchmark("mfcc", "--labels", LABELS))
    assert table["Digits, %"] == table["Keywords, %"] == table["Emotion, %"] == "100.0"
    assert table["Digits, train-classifier, %"] == table["Keywords, train-classifier, %"] == "100.0"
    assert float(table["Phones, clean, %"]) > float(table["Phones, harsh (mean of four), %"])
    assert "Frozen CTC character error, %" in table and "Speed, times real time" in table

    tasks = import_recipe("benchmark_tasks").TASKS
    for name, task in tasks.items():
        monkeypatch.setitem(tasks, name, task._replace(score=lambda _, row=name: {row: 1}))
    assert dict(run_benchmark("mfcc", "--labels", LABELS)) == table
    (tmp_path / "data/fsdd/1_1_0.wav").unlink()
    assert dict(run_benchmark("mfcc")).keys() & tasks.keys() == {"digits", "digit-classifier"}


def test_layer_sweep_has_one_column_for_each_layer_of_each_model(run_benchmark, tiny_run, tmp_path):
    tiny_run = shutil.copytree(tiny_run, tmp_path / "run")  # the scores are recorded in it
    arguments = "mfcc", tiny_run, "--tasks", "verification", "--layer"
    headings, scores = run_benchmark(*arguments, "all")
    assert headings == ["", "mfcc", f"{tiny_run}, layer 0", f"{tiny_run}, layer 1"]
    assert run_benchmark(*arguments, "1", "6")[1] == [*scores[:2], scores[3]]
