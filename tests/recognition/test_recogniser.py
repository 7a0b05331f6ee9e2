"""Inference with untrained recognisers: chunking, cached graphs and export."""

import json
import pickle
import subprocess
import sys

import numpy as np
import onnxruntime
import pytest
import soundfile
import torch
from conftest import TINY

import cpc_audio
from cpc_audio.config import Config
from cpc_audio.inference.batching import AudioSource
from cpc_audio.recognition.head import Head
from cpc_audio.recognition.language_data import LanguageData
from cpc_audio.recognition.recogniser import Recogniser
from cpc_audio.recognition.runner import open_runner
from cpc_audio.recognition.settings import HeadConfig
from cpc_audio.recognition.task import BestModelTracker, compute_windowed_features
from cpc_audio.recognition.text import Alphabet

AUDIO = np.random.default_rng(0).normal(0, 0.1, 250_123).astype(np.float32)
ALPHABET = Alphabet("characters", False, tuple(" aж"))


@pytest.fixture
def graph_cache(monkeypatch):
    """Graphs are cached only by a process that has not imported the networks yet."""
    monkeypatch.setattr("cpc_audio.cache.graphs._is_unpatched", lambda: True)


def save_recogniser(path, seed=0, directions=1, **settings):
    torch.manual_seed(seed)
    model = cpc_audio.CPC(Config().replace_settings(**TINY, directions=directions).model)
    config = HeadConfig(**{"head_width": 8, "head_blocks": 2} | settings)
    recogniser = Recogniser(model, ALPHABET, config).eval()
    recogniser.head.fit_standardisation(model(torch.from_numpy(AUDIO[None, :16_000]))[0].detach())
    torch.nn.init.normal_(recogniser.head.last.weight, std=0.3)
    recogniser.language_model = LanguageData(None, ALPHABET).build_model(["aж жa a"])
    recogniser.save(path)
    return recogniser


@torch.no_grad()
def score_in_padded_batch(recogniser, samples):
    features = recogniser.model(torch.from_numpy(samples)[None])
    padded, frame_count = torch.cat([features, torch.ones(1, 50, 16)], 1), features.shape[1]
    scores = recogniser.head.score_batch(padded, torch.tensor([frame_count]))
    return scores[0, : -(-frame_count // recogniser.head.stride)]


def decode_clip(runner):
    return dict(runner.decode([AudioSource(8000, [AUDIO[:8000]])], None))[0][0]


@pytest.mark.parametrize(
    "settings",
    [{}, {"frozen": True}, {"head_blocks": 0, "stride": 4}, {"directions": 2, "pooling": "mean"}],
    ids=str,
)
def test_chunked_and_cached_scores_match_batch(tmp_path, monkeypatch, graph_cache, settings):
    recogniser = save_recogniser(path := tmp_path / "weights", **settings)
    expected = score_in_padded_batch(recogniser, AUDIO)
    np.testing.assert_allclose(recogniser.log_probabilities(AUDIO), expected, atol=1e-3)
    open_runner(path, "cpu")
    monkeypatch.delattr(Head, "score_chunk")
    runner = open_runner(path, "cpu")
    for samples in AUDIO, AUDIO[:200]:
        chunks = [
            scores
            for _, scores in runner.compute_log_probabilities(
                [AudioSource(len(samples), [samples])]
            )
        ]
        expected = score_in_padded_batch(recogniser, samples)
        np.testing.assert_allclose(np.concatenate(chunks), expected, atol=1e-3)


def test_second_command_runs_beam_search_without_torch(tmp_path, monkeypatch, graph_cache):
    code = """
import sys
from cpc_audio.cli import main
main(["transcribe", "a.wav", "--model", ".", "--device", "cpu", "--json"])
sys.exit("torch" in sys.modules)
"""
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", samples := AUDIO[:16_000], 16_000, "FLOAT")
    transcripts = []
    for seed in 0, 1:  # new weights must invalidate the cache
        recogniser = save_recogniser(tmp_path / "model.safetensors", seed)
        transcripts += recogniser.transcribe(samples), recogniser.transcribe(samples, greedy=True)
        first = cpc_audio.transcribe("a.wav", tmp_path, device="cpu")
        second = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True)
        assert json.loads(second.stdout)["transcripts"] == first["transcripts"]
        assert first["transcripts"] == {"a": transcripts[-2]}
    assert len(set(transcripts)) == 4


def test_patched_head_is_not_cached(tmp_path, monkeypatch):
    expected = save_recogniser(path := tmp_path / "weights").words(AUDIO[:8000], greedy=True)
    forward = Head.forward
    with monkeypatch.context() as patch:
        patch.setattr(Head, "forward", lambda *arguments: forward(*arguments).roll(1, -1))
        assert decode_clip(open_runner(path, "cpu")) != expected
    assert decode_clip(open_runner(path, "cpu")) == expected


@pytest.mark.parametrize(
    "settings", [{"pooling": "mean"}, {"frozen": True, "directions": 2}], ids=str
)
def test_exported_graph_returns_log_probabilities(tmp_path, cli, settings):
    recogniser = save_recogniser(path := tmp_path / "weights", **settings)
    assert cli("export", "--model", path, "--out", tmp_path / "model.onnx").status == 0
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    assert json.loads(session.get_modelmeta().custom_metadata_map["symbols"]) == ["", " ", "a", "ж"]
    for length in 160, 480, 20_077:
        (actual,) = session.run(["log_probabilities"], {"samples": AUDIO[None, :length]})
        expected = recogniser.log_probabilities(AUDIO[:length])
        np.testing.assert_allclose(actual[0], expected, atol=1e-3)


def test_stream_can_be_pickled_mid_recording(tmp_path):
    stream = save_recogniser(tmp_path / "weights").stream()
    stream.push(AUDIO[:8000])
    assert pickle.loads(pickle.dumps(stream)).flush() == stream.flush() != []


def test_tracker_keeps_earlier_weights_only_if_significantly_better(tmp_path):
    tracker = BestModelTracker(save_recogniser(tmp_path / "weights"))
    for step, edit_count, expected_step in [(1, 200, 1), (2, 100, 2), (3, 110, 3), (4, 130, 3)]:
        tracker.latest.head.mean.fill_(step)
        tracker.update(step, edit_count)
        assert tracker.step == tracker.chosen.head.mean[0] == expected_step


def test_windowed_features_match_stateless_model():
    model, samples = cpc_audio.load_model("logmel"), torch.randn(2, 250 * 160 + 77)
    actual = compute_windowed_features(model, samples, torch.float32)
    torch.testing.assert_close(actual[:, :250], model(samples))


@pytest.mark.parametrize("directions", [1, 2])
@torch.no_grad()
def test_windowed_features_match_textbook_recurrence(directions):
    settings = TINY | {"directions": directions, "readout_width": 8}
    model = cpc_audio.CPC(Config().replace_settings(**settings).model)
    torch.nn.init.normal_(model.readout.output.weight)
    samples = torch.from_numpy(AUDIO[: 2 * 192 * 160]).view(2, -1)
    windows = model(samples, "encoder").reshape(4, 96, -1).transpose(0, 1)
    contexts = [model.context.network(windows)[0]]
    if directions == 2:
        contexts.append(model.backward_context.network(windows.flip(0))[0].flip(0))
    expected = model.readout(torch.cat(contexts, 2).transpose(0, 1).reshape(2, 192, -1))
    actual = compute_windowed_features(model, samples, torch.float32, slice(2, None, 5))
    torch.testing.assert_close(actual, expected[:, 2::5], atol=1e-4, rtol=1e-4)


def test_feature_noise_mixes_rows_and_keeps_expected_value():
    torch.manual_seed(0)
    features = torch.eye(2)[:, None].expand(2, 9000, 2)
    config = HeadConfig(pooling="mean", feature_dropout=0.4, feature_mixing=0.6, head_blocks=0)
    head, inputs = Head(2, 3, config), []
    head.first.register_forward_pre_hook(lambda _, arguments: inputs.extend(arguments))
    for noise_scale in 0.0, 0.5:
        head.score_batch(features, noise_scale=noise_scale)
    assert torch.equal(inputs[0], features[:, ::3])
    assert (inputs[1] == 0).float().mean() == pytest.approx(0.2, abs=0.02)
    means = inputs[1].mean(1)
    assert means.diagonal().tolist() == pytest.approx([1, 1], abs=0.05)
    assert all(0 < gain < 0.32 for gain in means.fliplr().diagonal())


def test_head_ignores_dimensions_absent_from_standardisation():
    head, features = Head(4, 3, HeadConfig(head_width=8, head_blocks=1)).eval(), torch.randn(30, 4)
    head.fit_standardisation(features[:, :3])
    expected = head.score_batch(features[None])
    assert torch.equal(head.score_batch((features + torch.eye(4)[3])[None]), expected)
    assert not torch.equal(head.score_batch((features + torch.eye(4)[2])[None]), expected)
