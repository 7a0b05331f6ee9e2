"""Classifiers and detectors, on synthetic sweeps and tones whose times are known."""

import csv
import json
import runpy
import shutil
import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from conftest import ROOT
from numpy.testing import assert_allclose

import cpc_audio
from cpc_audio.classification.dataset import build_dataset
from cpc_audio.classification.examples import has_temporal_order
from cpc_audio.classification.labels import parse_labels
from cpc_audio.classification.runner import Event, OutputFormat, ScoreAccumulator
from cpc_audio.classification.scoring import compute_metrics, estimate_threshold
from cpc_audio.corpus.index import index_corpus

RATE = 16_000
SWEEPS = {"falling": (3000, 600), "rising": (600, 3000), "steady": (5000, 5000)}
EVENT_TIMES = {1.0: "rising", 3.0: "falling", 5.5: "steady", 8.0: "rising"}
QUICK = {
    "wandb": "disabled",
    "device": "cpu",
    "head_width": 16,
    "batch_size": 8,
    "learning_rate": 0.02,
}


def generate_sweep(frequencies, rng, rate=RATE):
    frequencies = np.geomspace(*frequencies, int(rng.uniform(0.25, 0.35) * RATE))
    phase = 2 * np.pi * np.cumsum(frequencies * rng.uniform(0.97, 1.03)) / rate
    return 0.3 * np.sin(phase) + rng.normal(0, 0.01, len(phase))


def write_audio(path, samples, rate=RATE):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate)


def write_clips(directory, counts, seed, sweeps=SWEEPS, rate=RATE):
    rng = np.random.default_rng(seed)
    for (name, frequencies), count in zip(sweeps.items(), counts, strict=False):
        for index in range(count):
            write_audio(
                directory / name / f"{index}.wav", generate_sweep(frequencies, rng, rate), rate
            )
    return directory


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    root, rng = tmp_path_factory.mktemp("sounds"), np.random.default_rng(0)
    write_audio(root / "background.wav", rng.normal(0, 0.05, 12 * RATE))
    stream = rng.normal(0, 0.02, 10 * RATE)
    for time, name in EVENT_TIMES.items():
        sweep = generate_sweep(SWEEPS[name], rng)
        stream[int(time * RATE) :][: len(sweep)] += sweep
    write_audio(root / "stream.wav", stream)
    return SimpleNamespace(
        root=root,
        clips=write_clips(root / "clips", [5, 5, 12], seed=1),
        test=write_clips(root / "test", [2, 2, 2], seed=2),
        stream=root / "stream.wav",
        samples=soundfile.read(root / "stream.wav", dtype="float32")[0],
    )


@pytest.fixture(scope="module")
def classifier_run(data):
    run = data.root / "classifier"
    cpc_audio.train_classifier(data.clips, run, test=data.test, steps=30, **QUICK)
    return run


@pytest.fixture(scope="module")
def detector_run(data):
    run, background = data.root / "detector", data.root / "background.wav"
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("cpc_audio.classification.task._MAX_COPIES_PER_CLIP", 12)
        cpc_audio.train_classifier(data.clips, run, background=background, steps=100, **QUICK)
    return run


def test_classifier_learns_unbalanced_classes_from_five_clips(cli, data, classifier_run, tmp_path):
    result = json.loads((classifier_run / "results/train.json").read_text())
    assert result["accuracy"] == result["held_out_accuracy"] == 1
    assert result["held_out_clips"] == 22 and result["confusion"] == (2 * np.eye(3)).tolist()
    assert (classifier_run / "pictures/confusion.png").exists()
    table = tmp_path / "labels.csv"
    output = cli("classify", data.test, "--model", classifier_run, "--out", table, "--json").json()
    assert output["labels"] == {f"{name}/{i}": name for name in SWEEPS for i in range(2)}
    assert sum(output["probabilities"]["rising/0"].values()) == pytest.approx(1)
    assert [
        row["label"] for row in csv.DictReader(table.read_text("utf-8-sig").splitlines())
    ] == list(output["labels"].values())
    classifier = cpc_audio.load_classifier(classifier_run)
    samples, rate = soundfile.read(path := data.test / "rising/0.wav")
    assert classifier.predict(samples, rate) == "rising"
    expected = list(output["probabilities"]["rising/0"].values())
    assert_allclose(classifier.predict_proba([path, path]), [expected] * 2, atol=1e-4)


def test_detect_requires_background_and_valid_threshold(cli, data, classifier_run, detector_run):
    outcome = cli("detect", data.stream, "--model", classifier_run)
    assert outcome.status == 2 and "--background" in outcome.err
    outcome = cli("detect", data.stream, "--model", detector_run, "--threshold", 50)
    assert outcome.status == 2 and "--threshold" in outcome.err


def test_detect_finds_each_event_at_its_time(cli, data, detector_run, tmp_path):
    command = "detect", data.stream, "--model", detector_run, "--out", tmp_path
    events = cli(*command, "--json").json()["events"]
    assert [event["label"] for event in events] == list(EVENT_TIMES.values())
    centres = [(event["start"] + event["end"]) / 2 for event in events]
    assert_allclose(centres, np.array(list(EVENT_TIMES)) + 0.15, atol=0.15)
    assert (detector_run / "pictures/detection.png").exists()

    rows = list(
        csv.DictReader(
            (tmp_path / "stream.selections.txt").read_text().splitlines(), delimiter="\t"
        )
    )
    assert [float(row["Begin Time (s)"]) for row in rows] == [event["start"] for event in events]
    assert cli(*command, "--format", "audacity").status == 0
    labels = tmp_path / "stream.labels.txt"
    assert labels.read_text().split()[2::3] == list(EVENT_TIMES.values())
    labels.write_text("corrected by hand")
    assert cli(*command, "--format", "audacity").status == 2
    assert labels.read_text() == "corrected by hand"


def test_stream_file_and_onnx_agree(cli, data, detector_run, tmp_path):
    detector = cpc_audio.load_classifier(detector_run)
    expected_events, expected = detector.detect(data.stream), detector.predict_proba(data.stream)
    stream, events, steps = detector.stream(), [], []
    for chunk in [*np.array_split(data.samples, 137), None]:
        events += stream.flush() if chunk is None else stream.push(chunk)
        steps.append(stream.step_probabilities)
    assert [event[:3] for event in events] == [event[:3] for event in expected_events]
    assert_allclose(stream.probabilities, expected, atol=1e-4)

    assert cli("export", "--model", detector_run, "--out", tmp_path / "detector.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "detector.onnx")
    probabilities, step_probabilities = session.run(None, {"samples": data.samples[None]})
    assert_allclose(probabilities[0], expected, atol=1e-4)
    assert_allclose(step_probabilities[0], np.concatenate(steps), atol=1e-4)


def test_exported_classifier_matches_predict_proba(data, classifier_run, tmp_path):
    classifier = cpc_audio.load_classifier(classifier_run)
    classifier.export(tmp_path / "classifier.onnx")
    samples = data.samples[15_000:22_345]
    session = onnxruntime.InferenceSession(tmp_path / "classifier.onnx")
    actual = session.run(["probabilities"], {"samples": samples[None]})[0][0]
    assert_allclose(actual, classifier.predict_proba(samples), atol=1e-4)


def test_second_detect_command_does_not_import_torch(data, detector_run, monkeypatch):
    monkeypatch.delitem(sys.modules, "cpc_audio.kernels")  # simulates a new process
    cpc_audio.detect(data.stream, detector_run, device="cpu")
    code = (
        "import sys, cpc_audio; print(len(cpc_audio.detect(*sys.argv[1:], device='cpu')['events']),"
        "'torch' in sys.modules)"
    )
    command = [sys.executable, "-c", code, data.stream, detector_run]
    assert subprocess.check_output(command, text=True).split() == ["4", "False"]


def test_microphone_recipe_prints_events_from_file(data, detector_run, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", str(detector_run), "--file", str(data.stream)])
    runpy.run_path(str(ROOT / "recipes/microphone.py"), run_name="__main__")
    lines = capsys.readouterr().out.splitlines()
    assert [line.split("\t")[2] for line in lines] == list(EVENT_TIMES.values())


def test_table_cell_with_separator_gives_several_labels(data, tmp_path):
    rng, rows = np.random.default_rng(0), ["path,Sound Type,speaker"]
    for index, cell in enumerate(["rising", "steady", "rising;steady"] * 6):
        sweeps = [generate_sweep(SWEEPS[name], rng)[:4000] for name in cell.split(";")]
        write_audio(tmp_path / f"{index}.wav", sum(sweeps))
        rows.append(f"{index}.wav,{cell},s{index // 6}")
    (table := tmp_path / "table.csv").write_text("\n".join(rows))
    options = {"target": "Sound Type", "model": "logmel", "steps": 60} | QUICK
    result = cpc_audio.train_classifier(table, tmp_path / "run", **options)
    assert (result["class_names"], result["held_out_by"]) == (["rising", "steady"], "speakers")
    labels = cpc_audio.classify(table, tmp_path / "run")["labels"]
    assert [labels[name] for name in "012"] == [["rising"], ["steady"], ["rising", "steady"]]


def test_random_labels_with_duplicate_clips_score_near_chance(tmp_path):
    rng = np.random.default_rng(0)
    for index in range(24):
        samples = generate_sweep(rng.uniform(300, 7000, 2), rng)
        for copy in "ab":
            write_audio(tmp_path / f"clips/class{index % 2}/{index}{copy}.wav", samples)
    options = {"model": "logmel", "steps": 60} | QUICK
    result = cpc_audio.train_classifier(tmp_path / "clips", tmp_path / "run", **options)
    assert result["held_out_accuracy"] < 0.8


@pytest.mark.parametrize("fine_tune", [False, True])
def test_resume_is_bit_exact_and_test_set_decides_nothing(data, tiny_run, tmp_path, fine_tune):
    options = {"model": tiny_run, "fine_tune": fine_tune, "steps": 4, "checkpoint_every": 2} | QUICK
    cpc_audio.train_classifier(data.clips, tmp_path, **options)
    expected = (tmp_path / "model.safetensors").read_bytes()
    max((tmp_path / "checkpoints").iterdir()).unlink()
    cpc_audio.train_classifier(data.clips, tmp_path, test=data.test, resume=True)
    assert (tmp_path / "model.safetensors").read_bytes() == expected
    fingerprints = {cpc_audio.load_model(run).fingerprint() for run in (tmp_path, tiny_run)}
    assert len(fingerprints) == 1 + fine_tune


def test_precision_sets_dtype_of_feature_model(data, tmp_path, monkeypatch):
    monkeypatch.setattr("cpc_audio.runtime.device.has_bf16", lambda device: True)
    model_type, dtypes = type(cpc_audio.load_model("logmel")), []
    forward = model_type.forward

    def record_dtype(model, waveforms, layer="context", dtype=None):
        dtypes.append(dtype)
        return forward(model, waveforms, layer, dtype)

    monkeypatch.setattr(model_type, "forward", record_dtype)
    options = {"model": "logmel", "steps": 1, "precision": "bf16"} | QUICK
    cpc_audio.train_classifier(data.test, tmp_path, **options)
    assert torch.bfloat16 in dtypes


def test_stationary_classes_get_no_templates(classifier_run, tmp_path):
    clips = write_clips(tmp_path / "clips", [3, 3], 0, {"low": (500, 500), "high": (5000, 5000)})
    cpc_audio.train_classifier(clips, tmp_path / "run", model="logmel", steps=1, **QUICK)
    assert cpc_audio.load_classifier(tmp_path / "run").head.templates is None
    assert cpc_audio.load_classifier(classifier_run).head.templates is not None


def test_detector_stored_by_release_0_4_0_reproduces_scores_and_resumes(tmp_path, monkeypatch):
    stored = shutil.copytree(ROOT / "tests/stored/v1-0.4.0-classifier", tmp_path / "stored")
    monkeypatch.chdir(stored)
    detector = cpc_audio.load_classifier("detector")
    for name, expected in json.loads((stored / "probabilities.json").read_text()).items():
        actual = detector.predict_proba(f"clips/{name}.flac")
        assert_allclose(actual, list(expected.values()), atol=1e-5)
    assert cpc_audio.train_classifier("clips", "detector", resume=True, steps=22)["steps"] == 22


def test_ultrasonic_classes_are_separated_with_sample_rate(tmp_path):
    calls = {"high": (70_000, 60_000), "low": (40_000, 30_000)}
    clips = write_clips(tmp_path / "clips", [6, 6], 0, calls, rate=250_000)
    result = cpc_audio.train_classifier(
        clips, tmp_path / "run", sample_rate=250_000, steps=20, **QUICK
    )
    assert result["held_out_accuracy"] == 1
    assert cpc_audio.load_classifier(tmp_path / "run").predict(clips / "low/0.wav") == "low"


@pytest.mark.parametrize(
    ("counts", "extra_directory", "cause"),
    [
        ([3], None, "only one class"),
        ([3, 3], "empty", "empty: it has no usable clip"),
        ([3, 1], None, "only one training clip"),
    ],
)
def test_invalid_classes_are_rejected(cli, tmp_path, counts, extra_directory, cause):
    clips = write_clips(tmp_path / "clips", counts, 0)
    if extra_directory:
        (clips / extra_directory).mkdir()
    outcome = cli("train-classifier", clips, "--out", tmp_path / "run", "--model", "logmel")
    assert outcome.status == 2 and cause in outcome.err and not (tmp_path / "run").exists()


def test_short_and_unknown_test_clips_count_as_errors(cli, data, classifier_run, tmp_path):
    test = shutil.copytree(data.test, tmp_path / "test")
    write_audio(test / "rising/short.wav", np.ones(100) / 2)
    write_clips(test, [1], 3, {"unknown": SWEEPS["rising"]})
    run = shutil.copytree(classifier_run, tmp_path / "run")
    outcome = cli(
        "train-classifier", data.clips, "--out", run, "--resume", "--test", test, "--json"
    )
    assert outcome.json()["accuracy"] == 6 / 8
    assert "shorter than one frame" in outcome.err and "unknown were never seen" in outcome.err


@pytest.mark.parametrize(
    ("cells", "expected"),
    [
        (["rain; wind", "rain|hail", ""], [["rain", "wind"], ["hail", "rain"], []]),
        (['["rain", "wind"]', "['rain']"], [["rain", "wind"], ["rain"]]),
        (["rain, wind", "rain"], [["rain", "wind"], ["rain"]]),
        (["Boat, water vehicle", "rain"], [["Boat, water vehicle"], ["rain"]]),
    ],
)
def test_label_cells_are_split(cells, expected):
    assert parse_labels(cells, [False] * len(cells)) == expected


def test_temporal_order_distinguishes_sweeps_from_stationary_sounds():
    rng = np.random.default_rng(0)
    assert has_temporal_order([generate_sweep(SWEEPS["rising"], rng) for _ in range(5)])
    assert not has_temporal_order([generate_sweep(SWEEPS["steady"], rng) for _ in range(5)])
    assert not has_temporal_order([rng.normal(size=4000) for _ in range(5)])


@pytest.mark.parametrize("chunk_size", [1, 7, 100])
def test_events_merge_short_gaps_for_any_chunk_size(chunk_size):
    logits = np.full((40, 2), -9, np.float32)
    logits[[0, 10, 11, 14, 20, 39], 0], logits[11, 1] = 0, 9
    accumulator = ScoreAccumulator(OutputFormat(["a", "b"], False, 0.4, [0.35, 0.1], 0.1))
    events = [
        e for i in range(0, 40, chunk_size) for e in accumulator.push(logits[i : i + chunk_size])
    ]
    events += accumulator.push(logits[:0], duration=3.97)
    assert sorted(events) == [
        Event(0.0, 0.225, "a", 0.5),
        Event(1.0, 1.5, "a", 0.5),
        Event(1.1, 1.2, "b", pytest.approx(1, abs=1e-3)),
        Event(1.875, 2.225, "a", 0.5),
        Event(3.775, 3.97, "a", 0.5),
    ]


def test_threshold_extrapolates_to_one_false_alarm_per_hour():
    rng = np.random.default_rng(0)
    # With 1,000 exponential peaks an hour, one an hour exceeds log(1000).
    thresholds = np.array(
        [estimate_threshold(rng.exponential(size=250), 0.25, [50]) for _ in range(200)]
    )
    assert np.median(np.log(thresholds / (1 - thresholds))) == pytest.approx(np.log(1000), abs=0.5)


def test_threshold_from_short_background_stays_below_positives():
    peaks = np.linspace(-20, -2, 20)
    assert estimate_threshold(peaks, 0.003, [4, 6, 8]) == pytest.approx(1 / (1 + np.exp(-2)))


def test_metrics_count_unknown_labels_and_missing_predictions_as_errors():
    metrics = compute_metrics([["a"], ["a"], ["b"], ["c"]], [["a"], [], ["a"], ["a"]], ["a", "b"])
    assert metrics == {
        "accuracy": 0.25,
        "precision": {"a": 1 / 3, "b": None},
        "recall": {"a": 0.5, "b": 0.0},
        "confusion": [[1, 0], [1, 0]],
    }


def test_test_labels_do_not_change_training_labels():
    cells = ["Sparrow, House", "rain", "Sparrow", "RAIN", "RAIN"]
    expected = [["Sparrow, House"], ["rain"], ["Sparrow"], ["rain"], ["rain"]]
    assert parse_labels(cells, [False, False, True, True, True]) == expected


def test_detector_gives_no_label_to_background(data, detector_run):
    assert cpc_audio.load_classifier(detector_run).predict(data.root / "background.wav") is None


def test_annotated_spans_are_removed_from_background(tmp_path):
    write_audio(
        path := tmp_path / "long.wav", np.random.default_rng(0).normal(0, 0.1, 20 * 8000), 8000
    )
    spans = [(1, 2), (4.5, 5.5), (9, 10), (17, 18)]
    rows = [f"long.wav,{start},{end},call" for start, end in spans]
    (table := tmp_path / "table.csv").write_text("\n".join(["path,start,end,kind", *rows]))
    corpora = index_corpus(table), None, index_corpus(path)
    model = cpc_audio.load_model("logmel")
    segments = build_dataset(
        *corpora, "kind", model, single_fold=False, out=tmp_path
    ).background.segments
    actual, expected = np.zeros(20 * RATE, int), np.ones(20 * RATE, int)
    for start, length in zip(segments.starts, segments.lengths, strict=True):
        actual[start : start + length] += 1
    for start, end in spans:
        expected[int(start * RATE) : int(end * RATE)] = 0
    assert np.array_equal(actual, expected)


def test_subdirectories_of_classes_are_held_out_together(tmp_path):
    for seed, speaker in enumerate(["first", "second"]):
        for path in write_clips(tmp_path / speaker, [2, 2], seed).rglob("*.wav"):
            (directory := tmp_path / "clips" / path.parent.name / speaker).mkdir(
                parents=True, exist_ok=True
            )
            shutil.copy(path, directory)
    result = cpc_audio.train_classifier(
        tmp_path / "clips", tmp_path / "run", model="logmel", steps=1, **QUICK
    )
    assert (result["class_names"], result["held_out_by"]) == (["falling", "rising"], "speakers")


def test_unreadable_test_row_is_an_error(data, tmp_path):
    rows = [f"{path},{path.parent.name},train" for path in data.clips.rglob("*.wav")]
    rows.append(f"{tmp_path / 'missing.wav'},rising,test")
    (table := tmp_path / "table.csv").write_text("\n".join(["path,kind,split", *rows]))
    with pytest.raises(cpc_audio.DataError, match=r"(?s)test set may be incomplete.*missing\.wav"):
        cpc_audio.train_classifier(table, tmp_path / "run", target="kind", model="logmel")
