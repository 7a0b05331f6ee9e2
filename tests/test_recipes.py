"""Tests of the LibriSpeech recipes, and of the pipeline that they share with the demo."""

import csv
import json
import runpy
import shutil
import sys
from pathlib import PurePath

import numpy as np
import pytest
import soundfile
import torch
from conftest import ROOT, SYNTHETIC
from workload import shrink_everything

import cpc_audio
from cpc_audio import config, pipeline
from cpc_audio.corpus.recordings import Recording
from cpc_audio.data.augmentation import apply_augmentation
from cpc_audio.objectives.supervised import LabelledRecording, SupervisedTask

LABELS = SYNTHETIC / "alignments"


@pytest.fixture(autouse=True)
def small_workload(monkeypatch):
    """Other tests check the accuracy of the probes, the ONNX backend and the report."""
    shrink_everything(monkeypatch)
    monkeypatch.setattr("cpc_audio.inference.selection._MAX_ONNX_PARAMETER_COUNT", 0)
    monkeypatch.setattr(pipeline, "write_report", lambda run: run / "report.html")


@pytest.fixture
def audio(tmp_path):
    """Two utterances from each of three speakers, with transcripts."""
    directory = tmp_path / "LibriSpeech" / "part"
    directory.mkdir(parents=True)
    for speaker in ("101", "102", "201"):
        source = SYNTHETIC / "audio" / speaker / "1"
        for path in [*sorted(source.glob("*.opus"))[:2], *source.glob("*.txt")]:
            shutil.copy(path, directory)
    return directory


@pytest.fixture
def run_recipe(monkeypatch, capsys, audio, tmp_path):
    """Return a function that runs a recipe on `audio` for four steps, and returns its stdout."""
    monkeypatch.syspath_prepend(ROOT / "recipes")

    def run(name, *flags):
        flags = ["--data", tmp_path, "--train", "part", "--out", tmp_path / "run", *flags]
        flags += ["--steps", 4, "--wandb", "disabled", "--device", "cpu"]
        monkeypatch.setattr(sys, "argv", [name, *map(str, flags)])
        capsys.readouterr()
        runpy.run_path(str(ROOT / "recipes" / f"{name}.py"), run_name="__main__")
        return capsys.readouterr().out

    return run


def record_calls(monkeypatch, module, name, interrupt_at=None):
    """Return a list of each call's arguments. Call number `interrupt_at` raises instead."""
    calls, function = [], getattr(module, name)

    def wrapper(*arguments, **options):
        calls.append(arguments)
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        return function(*arguments, **options)

    monkeypatch.setattr(module, name, wrapper)
    return calls


def get_mtimes(directory, *patterns):
    return {path: path.stat().st_mtime_ns for glob in patterns for path in directory.rglob(glob)}


def read_json_files(directory, pattern):
    return [json.loads(path.read_text()) for path in directory.rglob(pattern)]


def test_librispeech_recipe_resumes_and_prints_full_table(run_recipe, monkeypatch, tmp_path):
    record_calls(monkeypatch, pipeline, "train_supervised", interrupt_at=2)
    with pytest.raises(SystemExit, match="130"):
        run_recipe("librispeech")
    finished = get_mtimes(tmp_path, "*.TextGrid", "*.npy", "step-*", "probe-*.json")
    assert len(get_mtimes(tmp_path / "alignments", "*.TextGrid")) == 6
    assert len(get_mtimes(tmp_path, "probe-*.json")) >= 3 * 5
    table = run_recipe("librispeech")
    assert finished.items() <= get_mtimes(tmp_path, "*").items()
    rows = ["untrained", "MFCC", "CPC", "supervised"]
    assert [line.split()[0] for line in table.splitlines()[1:5]] == rows
    results = read_json_files(tmp_path, "probe-*.json")
    assert sorted(result["row"] for result in results) == sorted(rows * 5)
    assert all(result["model_heard_test_speakers"] for result in results if result["row"] == "CPC")
    assert sum(result["hidden"] > 0 for result in results) == 8
    assert sum(not result["shares_speakers"] for result in results) == 8


def test_supervised_baseline_trains_only_on_probe_training_split(audio, monkeypatch, tmp_path):
    calls = record_calls(monkeypatch, pipeline, "train_supervised")
    test_names = {"101-1-0000", "102-1-0001"}
    (tmp_path / "test.txt").write_text("\n".join(test_names))
    result = cpc_audio.run_pipeline(
        audio, tmp_path / "run", labels=LABELS, supervised=True, test_list=tmp_path / "test.txt",
        steps=4, wandb="disabled",
    )  # fmt: skip
    phone_names, speaker_names = ({item.recording.name.stem for item in call[0]} for call in calls)
    assert speaker_names == {path.stem for path in audio.glob("*.opus")} - test_names
    assert len(phone_names) == 4 and len({name[:3] for name in phone_names}) == 2
    assert result["probes"]["supervised"]["phone"]["model_heard_test_speakers"] is False


def test_pipeline_on_other_probe_audio_reports_no_speaker_overlap(audio, speech, tmp_path):
    for path in audio.glob("*.opus"):
        path.rename(path.with_name("9" + path.name))
    labels = tmp_path / "labels"
    labels.mkdir()
    for path in LABELS.rglob("*-000[01].TextGrid"):
        shutil.copy(path, labels / f"9{path.name}")
    options = {"probe_audio": audio, "labels": labels, "steps": 2, "wandb": "disabled"}
    probes = cpc_audio.run_pipeline(speech, tmp_path / "run", **options)["probes"]
    assert list(probes) == ["untrained", "MFCC", "CPC"]
    assert probes["CPC"]["phone"]["model_heard_test_speakers"] is False


def test_demo_compares_its_model_with_pretrained_one(cli, audio, monkeypatch, tmp_path):
    def run_on_small_corpus(_, out, **options):
        return pipeline.run_pipeline(audio, out, **options)

    digits = {"test_bits_per_dim": 1.5, "independent_bits_per_dim": 2, "pictures": "pictures"}
    monkeypatch.setattr("cpc_audio.demo.run_pipeline", run_on_small_corpus)
    monkeypatch.setattr("cpc_audio.demo.run_digits_demo", lambda *_, **__: digits)
    output = cli("demo", "--out", tmp_path / "run", "--steps", 2, "--wandb", "disabled").out
    probes = json.loads((tmp_path / "run/results/table.json").read_text())["probes"]
    assert list(probes) == ["untrained", "MFCC", "CPC", "shipped"]
    shipped = probes["shipped"]["phone"]
    assert shipped["fingerprint"] == cpc_audio.load_model().fingerprint()
    assert shipped["accuracy"] > probes["CPC"]["phone"]["accuracy"]
    assert f"shipped       {100 * shipped['accuracy']:4.1f}" in output and "1.50 bits/dim" in output


def test_pipeline_rejects_wrong_label_count_before_training(audio, tmp_path):
    (tmp_path / "labels.txt").write_text("101-1-0000 1 2 3")
    with pytest.raises(cpc_audio.UserError, match="3 labels for 101-1-0000"):
        cpc_audio.run_pipeline(audio, tmp_path / "run", labels=tmp_path / "labels.txt", steps=1)
    assert not (tmp_path / "run").exists()


def test_pipeline_rejects_undecodable_samples_before_training(audio, tmp_path):
    soundfile.write(audio / "101-1-0009.wav", np.full(16_000, np.nan), 16_000, "FLOAT")
    with pytest.raises(cpc_audio.UserError, match=r"0009\.wav: it contains NaN"):
        cpc_audio.run_pipeline(audio, tmp_path / "run", steps=1)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("frame_count", [20, 300])
def test_supervised_targets_match_speed_perturbed_frames(tmp_path, frame_count):
    """Each sample's value encodes its frame. The padding of a short file must be unlabelled."""
    path, sample_count = tmp_path / "a.wav", frame_count * 160
    soundfile.write(path, (np.arange(sample_count) // 160) / 512, 16_000, "FLOAT")
    recording = Recording(path, PurePath("a.wav"), sample_count, None)
    examples = [LabelledRecording(recording, np.arange(frame_count, dtype=np.int32))]
    settings = config.PRESETS["small"].replace_settings(speed_change=0.3, filter_change=0.0)
    task = SupervisedTask(examples, frame_count, settings, torch.device("cpu"), torch.float32)
    batch = task.batch(0)
    samples = apply_augmentation(batch.samples, batch.augmentation)
    source_frames = samples[:, task.module["network"].margins[0] + 80 :: 160][:, :32] * 512
    is_labelled = batch.targets >= 0
    assert is_labelled.all() == (frame_count == 300)
    assert (source_frames - batch.targets)[is_labelled].abs().mean() < 0.05


def test_ablations_resume_and_write_table_and_plot(run_recipe, monkeypatch, tmp_path):
    probes = record_calls(monkeypatch, cpc_audio, "probe", interrupt_at=3)
    plots = record_calls(monkeypatch, sys.modules["matplotlib.figure"].Figure, "savefig")
    with pytest.raises(SystemExit, match="130"):
        run_recipe("ablations", "--labels", LABELS)
    assert "57.3" in run_recipe("ablations", "--labels", LABELS)
    runs = read_json_files(tmp_path, "config.json")
    assert len(probes) == len(runs) + 1
    variants = {json.dumps([run["model"], run["batch"], run["optimiser"]]) for run in runs}
    assert len(variants) == len(runs) - 1 == 20  # the own-window variant equals the preset
    assert {run["budget"]["steps"] for run in runs} == {4}
    rows = list(csv.DictReader((tmp_path / "run/ablations.csv").read_text().splitlines()))
    studies = ["preset"] * 9 + ["steps"] * 5 + ["source"] * 5 + ["count"] * 4
    assert [row["study"] for row in rows] == studies
    ((figure, _),) = plots
    assert list(figure.axes[3].lines[0].get_ydata()) == [float(r["accuracy"]) for r in rows[-4:]]


def test_ablation_is_probed_again_only_after_labels_change(run_recipe, monkeypatch, tmp_path):
    labels = shutil.copytree(LABELS, tmp_path / "labels", ignore=shutil.ignore_patterns("*-001*"))
    probes = record_calls(monkeypatch, cpc_audio, "probe")
    textgrid = labels / "101/1/101-1-0000.TextGrid"

    def run_and_count_probes():
        run_recipe("ablations", "--labels", labels, "--studies", "count")
        return len(probes)

    assert run_and_count_probes() == 4
    textgrid.touch()
    assert run_and_count_probes() == 4
    textgrid.write_text(textgrid.read_text().replace('"AH"', '"AA"'))  # the size is unchanged
    assert run_and_count_probes() == 8


def test_shipped_models_recipe_writes_both_models(monkeypatch, audio, tmp_path):
    monkeypatch.syspath_prepend(ROOT / "recipes")
    (other := tmp_path / "other").mkdir()
    speech, rate = soundfile.read(next(audio.glob("*.opus")))
    noise = np.random.default_rng(0).normal(0, 1e-4, len(speech) + 4 * rate)
    soundfile.write(other / "padded.wav", np.pad(speech[::-1], 2 * rate) + noise, rate)
    soundfile.write(other / "noisy.wav", speech + 300 * noise[: len(speech)], rate)
    out = tmp_path / "run"
    flags = ["--librispeech", audio, "--other", other, "--out", out, "--step-factor", 1e-4]
    monkeypatch.setattr(sys, "argv", ["recipe", *map(str, flags), "--wandb", "disabled"])
    runpy.run_path(str(ROOT / "recipes" / "shipped_models.py"), run_name="__main__")
    [trimmed] = (out / "corpus" / "other").glob("*.wav")
    assert trimmed.name == "padded.wav" and soundfile.info(trimmed).frames < len(speech) + rate // 2
    for name in "small-v5", "offline-v3":
        rebuilt = cpc_audio.load_model(out / name)
        assert rebuilt.config == cpc_audio.load_model(name).config
