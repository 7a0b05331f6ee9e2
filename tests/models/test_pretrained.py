import numpy as np
import pytest
import soundfile
from conftest import SYNTHETIC

import cpc_audio
from cpc_audio.models.loading import BUNDLED_MODELS

# Users pin these names, so a value must never change. New weights need a new name.
FINGERPRINTS = {
    "small-v2": "82b8049002ac4fb9",
    "small-v3": "f9d1dfe83f101ea2",
    "small-v4": "f1c3ba5019a027a6",
    "small-v5": "1355b8fe054428f0",
    "offline-v1": "ef629693e4170ea3",
    "offline-v2": "28a7cf35c9880e7e",
    "offline-v3": "6ff5c0a35bbf422f",
}
SPEECH = soundfile.read(SYNTHETIC / "audio/201/1/201-1-0000.opus", dtype="float32")[0]


def test_permanent_names_have_fixed_fingerprints():
    assert {
        name: cpc_audio.load_model(name).fingerprint() for name in BUNDLED_MODELS
    } == FINGERPRINTS


@pytest.mark.parametrize(("name", "causal"), [("shipped", True), ("offline", False)])
def test_pretrained_model_is_gain_invariant_and_more_robust_than_v2(name, causal):
    noisy = SPEECH + np.random.default_rng(0).normal(0, SPEECH.std() / 10**0.5, len(SPEECH))
    model = cpc_audio.load_model(name)
    assert (model.causal, model.dims()) == (causal, 256)
    assert np.allclose(*model.extract([noisy, noisy / 10]), atol=1e-4)

    def measure_noise_sensitivity(model):
        clean, degraded = model.extract([SPEECH, noisy])
        return np.square(degraded - clean).mean() / clean.var(0).mean()

    assert measure_noise_sensitivity(model) < 0.6 * measure_noise_sensitivity(
        cpc_audio.load_model("small-v2")
    )


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("small-v4", [0.963, -0.207, 0.386, -0.302, -0.048, 0.125]),
        ("offline-v2", [0.963, -0.302, 0.48, -0.341, 0.027, 0.069]),
        ("small-v5", [-0.993, 0.143, 0.718, 1.335, -0.312, 0.478]),
        ("offline-v3", [-0.864, -0.064, 0.607, 0.56, 0.016, 0.505]),
    ],
)
def test_permanent_names_have_fixed_features(name, expected):
    # A fingerprint does not cover the speaker network's constants, such as its time constant.
    features = cpc_audio.load_model(name).extract(SPEECH)
    assert features[150, [0, 191, 192, 223, 224, 255]] == pytest.approx(expected, abs=3e-3)
