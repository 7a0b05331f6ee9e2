"""The second stage: predict a teacher's clean features from augmented audio."""

import copy
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn
from torch.nn import functional as F

from cpc_audio.config import Config
from cpc_audio.data.augmentation import (
    Augmenter,
    map_frames_to_source,
    stack_rows,
)
from cpc_audio.data.windows import WindowSampler
from cpc_audio.frames import HOP
from cpc_audio.kernels import linear
from cpc_audio.models.cpc import CPC, Encoded
from cpc_audio.models.loading import load_network
from cpc_audio.models.readout import Readout
from cpc_audio.objectives.info_nce import InfoNCEObjective
from cpc_audio.objectives.projection import fit_phonetic_projection
from cpc_audio.objectives.stages import (
    Objective,
    WindowBatch,
    count_calibration_windows,
    sample_mixed_speed_lengths,
)
from cpc_audio.training.loader import move_batch

LOSS_WEIGHTS = {"loss": 0.1, "distillation": 4.0}
"""The weight of each metric in the objective. `loss` is the first stage's InfoNCE."""

_SPEED_CHANGE_FACTOR = 0.75  # of --speed-change; more would lengthen the teacher's windows
_ZERO_PROBABILITY = 0.1
_SMOOTHING_STD, _SMOOTHING_RADIUS = 2.0, 5  # of the Gaussian kernel, in frames
_MAX_CALIBRATION_WINDOWS = 1024
_MAX_READOUT_FIT_WINDOWS = 192
_READOUT_RIDGE = 100.0
_CALIBRATION_STREAM = 2  # distinguishes this generator from the training and validation ones


class DistillationTargets(NamedTuple):
    """The inputs of the distillation loss, besides the student's output."""

    clean_samples: Tensor | None
    """(sources, samples), set by `augment_batch`. They cover the student's at any speed."""
    teacher_frame_indices: Tensor
    """(batch, frames): the teacher frame that each student frame must predict; -1 for a pause."""
    candidates: Tensor | None
    """See `InfoNCEObjective.sample_candidates`."""


class Teacher(nn.Module):
    """A frozen network, with its features smoothed and projected. Checkpoints store its state.

    Args:
        student: The model being trained.
        network: The model to distil, or None for a copy of the student after the first stage.
        output_dims: The number of the student's features that are distilled.
    """

    is_ready: Tensor
    mean: Tensor
    projection: Tensor
    smoothing_kernel: Tensor

    def __init__(self, student: CPC, network: CPC | None, output_dims: int) -> None:
        super().__init__()
        self.is_student_copy = network is None
        self.network = (network or copy.deepcopy(student)).requires_grad_(False)
        config = self.network.config
        self.network.speaker = None  # only the phonetic features are distilled
        input_dims = config.directions * config.context_width
        if network:
            input_dims = network.dims() - config.speaker_dims
        self.register_buffer("is_ready", torch.tensor(False))
        self.register_buffer("mean", torch.zeros(input_dims))
        self.register_buffer("projection", torch.zeros(output_dims, input_dims))
        # Smoothing a causal teacher lowers its student's phone accuracy.
        self.register_buffer("smoothing_kernel", _create_kernel(smooths=not self.network.causal))
        self.register_load_state_dict_pre_hook(_migrate_teacher_state)

    def train(self, mode: bool = True) -> "Teacher":
        """Stay in eval mode."""
        return super().train(False)

    @torch.no_grad()
    def forward(self, windows: Tensor, dtype: torch.dtype) -> Tensor:
        """Map (batch, samples) to the targets, (batch, frames, phonetic dims), in fp32."""
        centred = self.compute_features(windows, dtype) - self.mean.to(dtype)
        return linear(centred, self.projection).float()

    @torch.no_grad()
    def compute_features(self, windows: Tensor, dtype: torch.dtype) -> Tensor:
        """Map (batch, samples) to the features before projection, (batch, frames, dims)."""
        contexts = self.network.encode(windows, dtype).contexts
        features = contexts if self.is_student_copy else self.network.readout(contexts)
        return smooth_frames(features[..., : len(self.mean)], self.smoothing_kernel)


def _create_kernel(*, smooths: bool) -> Tensor:
    """Return a Gaussian if `smooths`, and otherwise a unit impulse of the same length."""
    offsets = torch.arange(-_SMOOTHING_RADIUS, _SMOOTHING_RADIUS + 1) / _SMOOTHING_STD
    return (-offsets.square() / 2).exp() if smooths else (offsets == 0).float()


def smooth_frames(features: Tensor, kernel: Tensor) -> Tensor:
    """Average (batch, frames, dims) over time, weighted by a centred `kernel` of odd length.

    A phone lasts several frames, so a low-pass filter mostly attenuates non-phonetic variation.
    """
    frame_count, centre = features.shape[1], len(kernel) // 2
    padded = F.pad(kernel, (frame_count, frame_count))
    weights = padded.unfold(0, frame_count, 1)[centre + 1 : centre + 1 + frame_count].flip(0)
    return (weights / weights.sum(1, keepdim=True)).to(features.dtype) @ features


def _migrate_teacher_state(
    teacher: Teacher, state: dict[str, Tensor], prefix: str, *_: Any
) -> None:
    """Accept earlier releases' checkpoints: without smoothing, or with more or fewer outputs."""
    state.setdefault(f"{prefix}smoothing_kernel", _create_kernel(smooths=False))
    if f"{prefix}sounds" in state:
        state[f"{prefix}projection"] = state.pop(f"{prefix}sounds")
        del state[f"{prefix}voices"]
    if (stored := state.get(f"{prefix}projection")) is not None:
        teacher.projection = teacher.projection[: len(stored)]


class DistillationObjective(Objective):
    """Trains the model, through its readout, to match the teacher's projected features.

    Args:
        student: The model being trained. It must have a readout.
        config: The run's configuration.
        dtype: The precision of the forward passes.
        noise_sampler: Supplies recorded noise, or None for synthetic noise.

    Attributes:
        teacher: The frozen network and its projection.
        augmenter: Samples the student's speed and acoustic conditions.
    """

    def __init__(
        self,
        student: CPC,
        config: Config,
        dtype: torch.dtype,
        noise_sampler: WindowSampler | None = None,
    ) -> None:
        name = config.distillation.teacher
        output_dims = student.dims() - student.config.speaker_network_dims
        if config.distillation.speaker_share:  # otherwise no stage would fit the speaker projection
            output_dims = student.dims() - student.config.speaker_dims
        self.teacher = Teacher(student, load_network(name) if name else None, output_dims)
        self._student, self._config, self._dtype = student, config, dtype
        self._info_nce = InfoNCEObjective(student, config.batch)
        self.augmenter = Augmenter(
            speed_change=_SPEED_CHANGE_FACTOR * config.batch.speed_change,
            acoustic_probability=config.distillation.harsh_share,
            zero_probability=_ZERO_PROBABILITY,
            read_noise=noise_sampler.sample_window if noise_sampler else None,
        )
        margins = self.teacher.network.encoder.margins
        max_length = self.augmenter.get_max_source_length(self._info_nce.window_length)
        self._teacher_frame_count = max(1, math.ceil((max_length - sum(margins)) / HOP))
        self.source_length = self._teacher_frame_count * HOP + sum(margins)
        self._teacher_left_margin = margins[0]
        # Two windows from each source halve the teacher's work. They must not be mutual negatives.
        is_paired = self._info_nce.uses_whole_window and config.batch.batch_size % 2 == 0
        self._windows_per_source = 2 if is_paired else 1

    def sample_batch(self, sampler: WindowSampler, rng: Generator) -> WindowBatch:
        """Load windows with `DistillationTargets`."""
        batch_size, length = self._config.batch.batch_size, self._info_nce.window_length
        source_count = batch_size // self._windows_per_source
        windows, _ = sampler.sample_windows([self.source_length] * source_count, rng)
        source_lengths = sample_mixed_speed_lengths(self.augmenter, length, batch_size, rng)
        source_starts = (self.source_length - source_lengths) // 2
        augmentation = self.augmenter.sample(source_lengths, length, rng, source_starts)
        positions, is_zeroed = map_frames_to_source(
            augmentation, self._config.batch.window_frames, self._student.encoder.margins[0]
        )
        indices = (positions - self._teacher_left_margin) // HOP
        # Zero padding should produce the features of a pause.
        indices = indices.clamp(0, self._teacher_frame_count - 1).masked_fill(is_zeroed, -1)
        targets = DistillationTargets(None, indices, self._info_nce.sample_candidates(rng))
        samples = sampler.stack_windows(windows, self.source_length)
        return WindowBatch(samples, augmentation, targets)

    def augment_batch(self, batch: WindowBatch) -> WindowBatch:
        """Augment the student's samples, and keep the originals for the teacher."""
        targets = batch.targets._replace(clean_samples=batch.samples)
        samples = batch.samples.repeat_interleave(self._windows_per_source, 0)
        return super().augment_batch(batch._replace(samples=samples, targets=targets))

    def _find_quietest_frames(self, samples: Tensor) -> Tensor:
        """Map (batch, samples) to the centre of each row's quietest five frames, (batch, 1)."""
        frames = samples[:, self._teacher_left_margin :][:, : self._teacher_frame_count * HOP]
        frames = frames.unflatten(1, (-1, HOP))
        energies = (frames - frames.mean(2, keepdim=True)).square().sum(2)
        return F.pad(energies, (2, 2)).unfold(1, 5, 1).sum(2).argmin(1, keepdim=True)

    def compute_losses(self, encoded: Encoded, targets: DistillationTargets) -> dict[str, Tensor]:
        """Return InfoNCE's metrics, the terms of `LOSS_WEIGHTS` and their weighted `objective`."""
        # InfoNCE has a small weight here, so it scores one window of each source.
        scored = Encoded(*(tensor[:: self._windows_per_source] for tensor in encoded))
        metrics = self._info_nce.compute_losses(scored, targets.candidates)
        features = self._student.readout(encoded.contexts).float()
        phonetic = features[..., : len(self.teacher.projection)]
        metrics["distillation"] = F.mse_loss(phonetic, self._compute_teacher_targets(targets))
        terms = [weight * metrics[name] for name, weight in LOSS_WEIGHTS.items()]
        return metrics | {"objective": torch.stack(terms).sum()}

    def _compute_teacher_targets(self, targets: DistillationTargets) -> Tensor:
        samples, indices, _ = targets
        assert samples is not None
        features = self.teacher(samples, self._dtype)
        source_frame_indices = indices.reshape(len(samples), -1)
        source_frame_indices = source_frame_indices.where(
            source_frame_indices >= 0, self._find_quietest_frames(samples)
        )
        offsets = features.shape[1] * torch.arange(len(samples), device=samples.device)
        flat_indices = (source_frame_indices + offsets[:, None]).flatten()
        return features.flatten(0, 1).index_select(0, flat_indices).unflatten(0, indices.shape)

    def is_prepared(self) -> bool:
        """Return whether the teacher's projection has been fitted."""
        return bool(self.teacher.is_ready)

    @torch.no_grad()
    def prepare(self, sampler: WindowSampler) -> None:
        """Freeze the teacher, fit its projection, and fit the student's readout to the result."""
        rng = np.random.default_rng([_CALIBRATION_STREAM, self._config.seed])
        teacher, batch_size = self.teacher, self._config.batch.batch_size
        window_count = min(_MAX_CALIBRATION_WINDOWS, count_calibration_windows(self._config))
        batch_count = max(1, round(window_count / batch_size))
        if teacher.is_student_copy:
            for name, child in teacher.network.named_children():
                child.load_state_dict(getattr(self._student, name).state_dict())
        outputs, speaker_ids = [], []
        for _ in range(batch_count):
            windows, ids = sampler.sample_windows([self.source_length] * batch_size, rng)
            samples = stack_rows(windows, self.source_length).to(self._student.device)
            outputs.append(teacher.compute_features(samples, self._dtype).cpu())
            speaker_ids += ids
        features = torch.cat(outputs).float()
        teacher.mean.copy_(mean := features.mean((0, 1)))
        projection = fit_phonetic_projection(
            features.sub_(mean), torch.tensor(speaker_ids), len(teacher.projection)
        )
        teacher.projection.copy_(projection.T)
        teacher.is_ready.fill_(True)
        batch_count = min(batch_count, math.ceil(_MAX_READOUT_FIT_WINDOWS / batch_size))
        self._fit_readout([self.sample_batch(sampler, rng) for _ in range(batch_count)])

    def _fit_readout(self, batches: list[WindowBatch]) -> None:
        """Solve for the readout's two output matrices by ridge regression."""
        student, readout, inputs, outputs = self._student, self._student.readout, [], []
        assert isinstance(readout, Readout)
        for batch in batches:
            samples, _, targets = self.augment_batch(move_batch(batch, student.device))
            contexts = student.encode(samples, self._dtype).contexts
            inputs.append(torch.cat([contexts, readout.hidden(contexts).relu()], 2))
            undistilled = readout(contexts)[..., len(self.teacher.projection) :].float()
            outputs.append(torch.cat([self._compute_teacher_targets(targets), undistilled], 2))
        x, y = (torch.cat(tensors).flatten(0, 1).cpu().double() for tensors in (inputs, outputs))
        centred = x - x.mean(0)
        gram = centred.T @ centred + _READOUT_RIDGE * torch.eye(x.shape[1])
        weight = torch.linalg.solve(gram, centred.T @ y)
        direct_weight, output_weight = weight.T.float().tensor_split([contexts.shape[2]], 1)
        readout.direct.weight.copy_(direct_weight)
        readout.output.weight.copy_(output_weight)
        readout.direct.bias.copy_((y.mean(0) - x.mean(0) @ weight).float())
