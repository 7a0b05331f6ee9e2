"""The speaker network and the training stage that fits it."""

import math

import numpy as np
import pytest
import torch
from conftest import TINY
from torch.nn import functional as F
from torch.testing import assert_close

import cpc_audio
from cpc_audio.config import Config
from cpc_audio.corpus.index import index_corpus
from cpc_audio.data.augmentation import Augmenter, stack_rows
from cpc_audio.data.windows import create_samplers
from cpc_audio.models.cpc import CPC
from cpc_audio.models.speaker import TIME_CONSTANT_FRAMES, compute_decaying_sums
from cpc_audio.objectives.distillation import DistillationObjective
from cpc_audio.objectives.projection import fit_speaker_projection
from cpc_audio.objectives.speaker import SpeakerObjective, compute_pair_loss
from cpc_audio.runs.directory import RunDirectory

QUICK = TINY | {"wandb": "disabled", "device": "cpu"}


def create_model(**changes):
    return CPC(Config().replace_settings(**TINY | {"speaker_width": 8} | changes).model)


@pytest.mark.parametrize("frame_count", [1, 63, 64, 65, 700])
def test_decaying_sums_match_recurrence(frame_count):
    generator = torch.Generator().manual_seed(0)
    values = torch.randn(2, frame_count + 1, 3, generator=generator, dtype=torch.float64)
    expected = [values[:, 0]]
    for index in range(1, frame_count + 1):
        expected.append(math.exp(-1 / TIME_CONSTANT_FRAMES) * expected[-1] + values[:, index])
    actual = compute_decaying_sums(values[:, 1:], values[:, 0])
    assert_close(actual, torch.stack(expected[1:], 1))


@pytest.mark.parametrize(
    "changes", [{}, {"directions": 2}, {"context": "lstm", "encoder": "cpc-audio"}], ids=str
)
def test_speaker_dimensions_ignore_gain_batch_and_chunking(changes):
    model = create_model(**changes)
    samples = np.random.default_rng(0).normal(0, 0.1, 160 * 2500).astype(np.float32)
    samples *= np.sin(np.arange(len(samples)) / 3000) ** 2
    with torch.no_grad():  # one step over the whole recording
        expected = model(torch.from_numpy(samples)[None])[0, :, -4:].numpy()
    for actual in model.extract([samples, 0.01 * samples, samples[:999]])[:2]:
        np.testing.assert_allclose(actual[:, -4:], expected, atol=1e-3)
    assert np.ptp(expected, axis=0).max() > 0.02


def test_speaker_dimensions_are_finite_in_digital_silence():
    assert np.isfinite(create_model().extract(np.zeros(16_000))).all()


def test_speaker_embedding_converges_after_signal_change():
    model, times = create_model(), np.arange(160 * 6 * TIME_CONSTANT_FRAMES)
    low, high = np.sin(0.1 * times), np.sin(times)
    only_low, only_high, switched = (
        model.extract(samples)[:-5, -4:] for samples in (low, high, np.concatenate([low, high]))
    )
    distances = np.linalg.norm(switched[[len(only_low) + 20, -1]] - only_high[-1], axis=1)
    assert distances[1] < 0.1 * distances[0]


def test_pair_loss_matches_reference():
    embeddings, expected = torch.randn(6, 4, generator=torch.Generator().manual_seed(0)), []
    for index, partner in enumerate([1, 0, 3, 2, 5, 4]):
        scores = (12 * F.cosine_similarity(embeddings[index], embeddings)).exp()
        expected.append(-(scores[partner] / scores[torch.arange(6) != index].sum()).log())
    assert_close(compute_pair_loss(embeddings), torch.stack(expected).mean())


def test_windows_of_pair_share_their_speed():
    class ConstantSampler:
        def sample_pairs(self, lengths, rng):
            return [np.ones(length, np.float32) for length in lengths for _ in range(2)]

        stack_windows = staticmethod(stack_rows)

    config = Config().replace_settings(**TINY)
    objective = SpeakerObjective(create_model(), config, Augmenter(0.15), torch.float32)
    batch = objective.sample_batch(ConstantSampler(), np.random.default_rng(0))
    speeds = batch.augmentation.increments.view(-1, 2)
    assert torch.equal(speeds[:, 0], speeds[:, 1]) and len(speeds.unique()) > 5


def test_projection_keeps_directions_that_are_stable_within_pairs_and_windows():
    generator = torch.Generator().manual_seed(0)
    means = 0.1 * torch.randn(400, 6, generator=generator)
    means[:, :3] += torch.randn(200, 3, generator=generator).repeat_interleave(2, 0)
    means[:, 3] += 3 * torch.randn(400, generator=generator)  # differs within a pair
    means -= means.mean(0)
    frame_covariance = torch.diag(torch.tensor([0, 0, 100.0, 0, 0, 0]))
    projection = fit_speaker_projection(means, frame_covariance, 2)
    projected = means @ projection
    assert (projected - means[:, :2] @ projection[:2]).norm() < 0.1 * projected.norm()
    assert projected.square().mean() == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("direction_count", [1, 2])
def test_prepare_fits_only_speaker_projection(speech, direction_count):
    model = create_model(speaker_projection_dims=2, directions=direction_count)
    torch.nn.init.normal_(model.readout.output.weight)
    config = Config().replace_settings(**TINY | {"steps": 512})
    objective = SpeakerObjective(model, config, Augmenter(0.15), torch.float32)
    sampler, _ = create_samplers(index_corpus(speech))
    batch = objective.sample_batch(sampler, np.random.default_rng(0))
    samples = objective.augment_batch(batch).samples
    with torch.no_grad():
        before = model(samples)
        objective.prepare(sampler)
        after = model(samples)
        objective.prepare(None)  # the context is unchanged, so it reads no audio
    assert (before != after).flatten(0, 1).any(0).nonzero().flatten().tolist() == [12, 13]
    means = after[..., 12:14].mean(1)
    assert means.mean(0).abs().max() < 0.3 and 0.4 < means.std() < 0.8


@pytest.mark.parametrize(
    ("source_settings", "expected_dims"),
    [({"speaker_width": 0}, 2), ({}, 0), ({"speaker_projection_dims": 4}, 4)],
)
def test_projection_is_added_only_with_new_speaker_network(
    speech, tmp_path, monkeypatch, source_settings, expected_dims
):
    monkeypatch.setattr(Config, "is_short_run", False)
    create_model(context_width=32, **source_settings).save(path := tmp_path / "source.safetensors")
    options = QUICK | {"context_width": 32, "distil_share": 1, "speaker_share": 1}
    cpc_audio.train(speech, run := tmp_path / "run", init_from=path, steps=1, **options)
    assert cpc_audio.load_model(run).config.speaker_projection_dims == expected_dims


def test_resume_accepts_automatic_speaker_settings(speech, tmp_path):
    options = QUICK | {"context_width": 32, "speaker_width": 0, "speaker_projection_dims": 0}
    for step_count in 1, 2:
        result = cpc_audio.train(speech, tmp_path, steps=step_count, resume=True, **options)
        assert result["steps"] == step_count


@pytest.mark.parametrize(("speaker_share", "expected_dims"), [(0.2, 12), (0, 14)])
def test_projection_outputs_are_distilled_without_speaker_stage(speaker_share, expected_dims):
    config = Config().replace_settings(**TINY | {"speaker_share": speaker_share})
    model = create_model(speaker_projection_dims=2)
    assert (
        len(DistillationObjective(model, config, torch.float32).teacher.projection) == expected_dims
    )


def test_speaker_stage_learns_and_keeps_phonetic_dimensions(speech, tmp_path, monkeypatch):
    monkeypatch.setattr("cpc_audio.training.loop.LOG_INTERVAL", 10)
    source = create_model(speaker_width=0)
    torch.nn.init.normal_(source.readout.output.weight)
    source.save(path := tmp_path / "source.safetensors")
    options = {"distil_share": 1, "speaker_share": 1, "speaker_width": 32, "harsh_share": 0}
    cpc_audio.train(speech, run := tmp_path / "run", init_from=path, steps=30, **QUICK | options)
    losses = [row.get("train/speaker") for row in RunDirectory(run).read_metrics()]
    assert losses[-2] < 0.9 * losses[0]
    samples = np.random.default_rng(0).normal(size=4000)
    before, after = source.extract(samples), cpc_audio.load_model(run).extract(samples)
    np.testing.assert_allclose(after[:, :12], before[:, :12], atol=1e-4)
    assert after.shape == before.shape


@pytest.mark.parametrize(
    ("settings", "expected_dims"), [({}, 4), ({"speaker_share": 0}, 0), ({"distil_share": 0}, 0)]
)
def test_model_has_speaker_network_only_if_trained(speech, tmp_path, settings, expected_dims):
    cpc_audio.train(speech, tmp_path, steps=1, **QUICK | settings)
    assert cpc_audio.load_model(tmp_path).config.speaker_dims == expected_dims
