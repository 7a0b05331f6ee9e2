"""Files that release 0.3.0 wrote. They are never regenerated."""

import json
import pickle
import shutil

import numpy as np
import pytest
from conftest import ROOT
from numpy.testing import assert_allclose
from safetensors.torch import load_file
from torch.testing import assert_close

import cpc_audio


@pytest.fixture
def stored(tmp_path, monkeypatch):
    directory = shutil.copytree(ROOT / "tests/stored/v1-0.3.0", tmp_path / "stored")
    monkeypatch.chdir(directory)
    return directory


def read_teacher_tensors(checkpoint_path):
    return {key: value for key, value in load_file(checkpoint_path).items() if ".teacher." in key}


def test_distillation_checkpoint_resumes_with_stored_teacher(stored):
    expected = read_teacher_tensors("distillation/checkpoints/step-000000016.safetensors")
    expected["model.teacher.projection"] = expected.pop("model.teacher.sounds")
    del expected["model.teacher.voices"]
    assert cpc_audio.train("tones", "distillation", resume=True)["steps"] == 20
    actual = read_teacher_tensors("distillation/checkpoints/step-000000020.safetensors")
    assert expected["model.teacher.is_ready"]
    assert actual.pop("model.teacher.smoothing_kernel").tolist() == [0] * 5 + [1] + [0] * 5
    assert_close(actual, expected, atol=0, rtol=0)
    rows = map(json.loads, (stored / "distillation/metrics.jsonl").read_text().splitlines())
    assert any(row["step"] == 20 and "train/distillation" in row for row in rows)


def test_features_directory_is_current_and_matches_model(stored):
    assert cpc_audio.extract("tones/u0.flac", "features", "distillation")["written"] == 0
    cpc_audio.extract("tones/u0.flac", "new", "distillation")
    assert_allclose(np.load("new/u0.npy"), np.load("features/u0.npy"), atol=1e-4)


def test_recogniser_reproduces_stored_transcripts(stored):
    expected = json.loads((stored / "transcripts.json").read_text("utf-8"))
    actual = cpc_audio.transcribe("tones", "ctc")
    assert actual["transcripts"] == expected["transcripts"]
    for name, words in expected["words"].items():
        assert [{key: word[key] for key in words[0]} for word in actual["words"][name]] == words


def test_ctc_run_resumes(stored):
    assert cpc_audio.ctc("tones", "ctc", resume=True, steps=302)["steps"] == 302


def test_ctc_alignments_are_current(stored):
    result = cpc_audio.align("tones", "alignments", model="ctc")
    assert (result["aligned"], result["written"]) == (8, 0)


def test_pickled_transformers_reproduce_stored_rows(stored):
    for transformer, expected in pickle.loads((stored / "transformers.pickle").read_bytes()):
        assert_allclose(transformer.transform(["tones/u0.flac"]), expected, atol=1e-4)
