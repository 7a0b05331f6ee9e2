"""Files that release 0.5.0 wrote, with a speaker network and no speaker projection."""

import pickle
import shutil

from conftest import ROOT
from numpy.testing import assert_allclose

import cpc_audio

STORED = ROOT / "tests/stored/v1-0.5.0"
TONES = ROOT / "tests/stored/v1-0.3.0/tones"


def test_pickled_transformer_reproduces_stored_row():
    transformer, expected = pickle.loads((STORED / "transformer.pickle").read_bytes())
    assert_allclose(transformer.transform([TONES / "u0.flac"]), expected, atol=1e-4)


def test_distillation_checkpoint_resumes_through_speaker_stage(tmp_path):
    run = shutil.copytree(STORED / "run", tmp_path / "run")
    assert cpc_audio.train(TONES, run, resume=True)["steps"] == 12
    config = cpc_audio.load_model(run).config
    assert (config.speaker_network_dims, config.speaker_projection_dims) == (4, 0)
