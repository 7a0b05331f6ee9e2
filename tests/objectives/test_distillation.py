"""The second training stage, distillation, and the schedule of stages."""

import numpy as np
import pytest
import soundfile
import torch
from conftest import TINY
from torch.testing import assert_close

import cpc_audio
from cpc_audio import UserError
from cpc_audio.config import Config
from cpc_audio.corpus.index import index_corpus
from cpc_audio.data.augmentation import stack_rows
from cpc_audio.data.windows import create_samplers
from cpc_audio.models.cpc import CPC
from cpc_audio.objectives.distillation import DistillationObjective, smooth_frames
from cpc_audio.objectives.projection import fit_phonetic_projection
from cpc_audio.objectives.stages import Objective, Stage, StageSchedule
from cpc_audio.runs.directory import RunDirectory

QUICK = TINY | {"wandb": "disabled", "device": "cpu"}
STAGES = {"distil_share": 2 / 3, "speaker_share": 0.5}


def test_projection_keeps_synthetic_phones_and_drops_speakers():
    generator = torch.Generator().manual_seed(0)

    def sample_normal(*shape):
        return torch.randn(*shape, generator=generator)

    speaker_ids = torch.arange(60) % 6
    phone_ids = torch.randint(5, (60, 4), generator=generator).repeat_interleave(10, 1)
    timbres = 3 * sample_normal(6, 2)[speaker_ids, None].expand(-1, 40, -1)
    features = torch.cat(
        [sample_normal(5, 3)[phone_ids], timbres, 0.1 * sample_normal(60, 40, 20)], 2
    )
    features += 0.05 * sample_normal(60, 40, 25)
    features -= features.mean((0, 1))
    projection = fit_phonetic_projection(features, speaker_ids, 2)
    phonetic = features[..., :3] @ projection[:3]
    assert (features @ projection - phonetic).norm() < 0.2 * phonetic.norm()


def test_teacher_frame_indices_match_speed_perturbed_frames():
    class RampSampler:
        def sample_windows(self, lengths, rng):
            return [1e4 * i + np.arange(1, n + 1, dtype="f4") for i, n in enumerate(lengths)], None

        stack_windows = staticmethod(stack_rows)

    config = Config().replace_settings(**TINY | {"batch_size": 40, "harsh_share": 0})
    model = CPC(config.model)
    objective = DistillationObjective(model, config, torch.float32)
    batch = objective.sample_batch(RampSampler(), np.random.default_rng(0))
    samples, _, targets = objective.augment_batch(batch)
    centres = samples[:, model.margins[0] + 80 :: 160][:, :32]
    teacher_centres = model.margins[0] + 80 + 160 * targets.teacher_frame_indices
    teacher_centres += 10_000 * (torch.arange(40)[:, None] // 2)  # two windows from each source
    assert (centres - teacher_centres).abs()[centres > 0].max() < 84
    assert torch.equal(targets.teacher_frame_indices < 0, centres == 0)
    assert 0 < (centres == 0).float().mean() < 0.1
    assert len(batch.augmentation.increments.unique()) > 5


@pytest.mark.parametrize("frame_count", [1, 2, 9])
def test_smoothing_matches_weighted_mean(frame_count):
    features = torch.randn(2, frame_count, 3, generator=torch.Generator().manual_seed(0))
    kernel = [1.0, 2.0, 7.0, 3.0, 0.5]
    actual = smooth_frames(features, torch.tensor(kernel))
    for index in range(frame_count):
        weights = {i: w for i, w in enumerate(kernel, index - 2) if 0 <= i < frame_count}
        expected = sum(w * features[:, i] for i, w in weights.items()) / sum(weights.values())
        assert_close(actual[:, index], expected)


@pytest.mark.parametrize(("direction_count", "tap_count"), [(1, 1), (2, 11)])
def test_only_bidirectional_teacher_is_smoothed(direction_count, tap_count):
    config = Config().replace_settings(**TINY | {"directions": direction_count})
    teacher = DistillationObjective(CPC(config.model), config, torch.float32).teacher
    assert teacher.smoothing_kernel.count_nonzero() == tap_count


@pytest.mark.parametrize("batch_size", [3, 6])
def test_shared_teacher_pass_matches_one_pass_per_window(speech, batch_size):
    config = Config().replace_settings(**TINY | {"batch_size": batch_size, "steps": 8})
    model, (sampler, _) = CPC(config.model), create_samplers(index_corpus(speech))
    objective = DistillationObjective(model, config, torch.float32)
    objective.prepare(sampler)
    batch = objective.sample_batch(sampler, np.random.default_rng(1))
    samples, _, targets = objective.augment_batch(batch)
    assert len(targets.clean_samples) == 3 and len(samples.unique(dim=0)) == batch_size
    indices = targets.teacher_frame_indices.clamp(min=0)
    expected = torch.stack(
        [
            objective.teacher(source[None], torch.float32)[0, indices[row]]
            for row, source in enumerate(batch.samples.repeat_interleave(batch_size // 3, 0))
        ]
    )
    encoded = model.encode(samples, torch.float32)
    metrics = objective.compute_losses(encoded, targets._replace(teacher_frame_indices=indices))
    assert_close(
        metrics["distillation"], (model.readout(encoded.contexts) - expected).square().mean()
    )


def test_each_stage_has_its_own_learning_rate_schedule(speech, tmp_path, monkeypatch):
    monkeypatch.setattr("cpc_audio.training.loop.LOG_INTERVAL", 1)
    cpc_audio.train(speech, tmp_path, steps=12, distil_share=0.75, speaker_share=1 / 3, **QUICK)
    rows = [row for row in RunDirectory(tmp_path).read_metrics() if "train/loss" in row]
    assert ["train/distillation" in row for row in rows] == [False] * 3 + [True] * 6 + [False] * 3
    assert ["train/speaker" in row for row in rows] == [False] * 9 + [True] * 3
    rates = [row["train/learning_rate"] / 3e-3 for row in rows]
    short_stage = [1, 5 / 6, 5 / 18]
    long_stage = [1, 1, 35 / 36, 25 / 36, 15 / 36, 5 / 36]
    assert rates == pytest.approx(short_stage + long_stage + short_stage)


def test_schedule_runs_three_stages_in_order():
    class EmptyObjective(Objective):
        sample_batch = compute_losses = None

    stages = [Stage(EmptyObjective(), fraction) for fraction in (0.5, 0.25, 0.25)]
    schedule = StageSchedule(stages, warmup_fraction=0.1)
    for progress, index, position in (0.25, 0, 0.5), (0.5, 1, 0.1), (0.7, 1, 0.8), (0.9, 2, 0.6):
        schedule.advance(progress)
        assert schedule.objective is stages[index].objective
        assert schedule.get_stage_progress(progress) == pytest.approx(position)


def test_prepare_fits_readout_to_teacher(speech):
    config = Config().replace_settings(**TINY | {"harsh_share": 0, "speed_change": 0, "steps": 64})
    model, (sampler, _) = CPC(config.model), create_samplers(index_corpus(speech))
    objective = DistillationObjective(model, config, torch.float32)
    objective.prepare(sampler)
    batch = objective.sample_batch(sampler, np.random.default_rng(0))
    samples, _, targets = objective.augment_batch(batch)
    encoded = model.encode(samples, torch.float32)
    fitted_error = objective.compute_losses(encoded, targets)["distillation"]
    model.readout.pass_through()
    assert fitted_error < 0.85 * objective.compute_losses(encoded, targets)["distillation"]


@pytest.mark.parametrize("stop_step", [2, 3, 4, 5])
def test_resume_is_bit_exact_around_stage_change(speech, tmp_path, monkeypatch, stop_step):
    monkeypatch.setattr("cpc_audio.training.checkpoints.RETAINED_CHECKPOINT_COUNT", 9)
    run, noise = tmp_path / "run", tmp_path / "noise.wav"
    soundfile.write(noise, np.random.default_rng(0).uniform(-1, 1, 3000), 8000)
    cpc_audio.train(speech, run, steps=6, checkpoint_every=stop_step, noise=noise, **QUICK | STAGES)
    expected = (run / "model.safetensors").read_bytes()
    for later_checkpoint in sorted((run / "checkpoints").iterdir())[1:]:
        later_checkpoint.unlink()
    cpc_audio.train(speech, run, resume=True)
    assert (run / "model.safetensors").read_bytes() == expected


def test_short_run_from_shipped_model_preserves_features(speech, tmp_path):
    options = {"batch_size": 2, "window_frames": 32, "learning_rate": 1e-5, "wandb": "disabled"}
    cpc_audio.train(speech, tmp_path, init_from="offline", steps=3, **options)
    samples = np.random.default_rng(0).normal(size=4000)
    before, after = (cpc_audio.load_model(name).extract(samples) for name in ("offline", tmp_path))
    assert 0 < np.linalg.norm(after - before) < 0.02 * np.linalg.norm(before)


def test_bidirectional_model_initialises_from_causal_model_and_teaches_one(speech, tmp_path):
    causal, teacher, student = (tmp_path / name for name in ("causal", "teacher", "student"))
    cpc_audio.train(speech, causal, steps=2, **QUICK | {"distil_share": 0, "readout_width": 0})
    options = {"steps": 4, "wandb": "disabled", "batch_size": 3, "window_frames": 32}
    cpc_audio.train(speech, teacher, init_from=causal, directions=2, **options)
    cpc_audio.train(speech, student, init_from=causal, teacher=teacher, distil_share=1, **options)
    assert [cpc_audio.load_model(run).causal for run in (teacher, student)] == [False, True]
    assert "train/distillation" in RunDirectory(student).read_metrics()[0]
    with pytest.raises(UserError, match="--distil-share must be above 0"):
        cpc_audio.train(speech, tmp_path / "paper", preset="paper", teacher=teacher)
