"""`CPCTask`: adapts a sequence of objectives on audio windows to the training loop."""

import logging
import math
from collections.abc import Callable, Mapping
from functools import cached_property
from pathlib import Path

import numpy as np
import torch
from numpy.random import Generator
from torch import Tensor, nn

from cpc_audio.audio.resampling import Samples
from cpc_audio.config import Config
from cpc_audio.data.windows import DeviceWindowSampler, WindowSampler
from cpc_audio.errors import ConfigError
from cpc_audio.frames import HOP
from cpc_audio.models.cpc import CPC, Encoded
from cpc_audio.models.readout import Readout
from cpc_audio.objectives.distillation import DistillationObjective
from cpc_audio.objectives.info_nce import InfoNCEObjective
from cpc_audio.objectives.speaker import LEARNING_RATE_FACTOR, SpeakerObjective
from cpc_audio.objectives.stages import Objective, Stage, StageSchedule, WindowBatch
from cpc_audio.runtime.device import get_preload_capacity
from cpc_audio.runtime.distributed import create_rank_rng, run_on_rank_zero
from cpc_audio.training.loader import move_batch
from cpc_audio.training.task import Task, average_metrics

logger = logging.getLogger(__name__)

LossTerm = Callable[[Encoded], Tensor]
"""Returns a scalar to add to the objective. If it is a module, its parameters are trained too."""
Augment = Callable[[Samples, Generator], Samples]
"""Transforms a window, (samples,). Resume is exact if it uses only the given generator."""

CHANCE_BOUND = 0.05
"""A mutual information bound below this many nats means that the model has learned nothing."""

VALIDATION_BATCH_COUNT = 12
_TRAINING_STREAM, _VALIDATION_STREAM = 0, 1  # distinguish the two random generators


class CPCTask(Task):
    """Trains `model` with InfoNCE and then, if configured, distillation and the speaker loss.

    Args:
        model: The model to train, which is moved to `device`.
        samplers: The sources of training and of validation windows.
        config: The run's configuration.
        device: The training device.
        dtype: The precision of the forward pass.
        noise_sampler: Supplies recorded noise for distillation, or None for synthetic noise.
        losses: User-defined terms to add to the objective, keyed by the names to log them under.
        augment: A user-defined transform, applied to each window after the built-in ones.
        may_preload: Whether the training audio recurs, so that copying it to a GPU saves time.
    """

    unit = "audio_seconds"

    def __init__(
        self,
        model: CPC,
        samplers: tuple[WindowSampler, WindowSampler],
        config: Config,
        device: torch.device,
        dtype: torch.dtype,
        *,
        noise_sampler: WindowSampler | None = None,
        losses: Mapping[str, LossTerm] | None = None,
        augment: Augment | None = None,
        may_preload: bool = False,
    ) -> None:
        self.model, self.device, self.dtype = model, device, dtype
        self._config, self._losses, self._augment = config, dict(losses or {}), augment
        self._training_sampler, self._validation_sampler = samplers
        self._batch_sampler, self._may_preload = self._training_sampler, may_preload and not augment
        self._info_nce = InfoNCEObjective(model, config.batch)
        self._objective: Objective = self._info_nce
        self._has_warned_at_chance = False

        fraction = config.distillation.distil_share
        self._stages = [Stage(self._info_nce, 1 - fraction)]
        modules = {f"loss_{k}": v for k, v in self._losses.items() if isinstance(v, nn.Module)}
        if fraction:
            distillation = DistillationObjective(model, config, dtype, noise_sampler)
            modules["teacher"] = distillation.teacher
            speaker_fraction = fraction * config.distillation.speaker_share if model.speaker else 0
            self._stages.append(Stage(distillation, fraction - speaker_fraction))
            if speaker_fraction:
                speaker = SpeakerObjective(
                    model, config, distillation.augmenter, dtype, lambda x: self.gather_examples(x)
                )
                if speaker.projection_state:
                    modules["speaker_projection"] = speaker.projection_state
                self._stages.append(Stage(speaker, speaker_fraction))
                self.learning_rate_factors = {"student.speaker.": LEARNING_RATE_FACTOR}
        if fraction < 1 and not config.is_short_run and isinstance(model.readout, Readout):
            model.readout.pass_through()  # a trained readout would not track a changing context

        self.module = (nn.ModuleDict({"student": model, **modules}) if modules else model).to(
            device
        )
        self.has_unused_parameters = bool(modules) or isinstance(model.readout, Readout)
        is_builtin = type(self) is CPCTask and not losses and not model.config.is_custom
        self.is_separable = is_builtin and self._info_nce.uses_whole_window
        frame_count = config.batch.batch_size * config.batch.window_frames
        self.units_per_step = frame_count * HOP / model.config.sample_rate

    @cached_property
    def _schedule(self) -> StageSchedule:
        """Built on first use, because it depends on the restored checkpoint."""
        stages, readout = self._stages, self.model.readout
        has_trained_readout = isinstance(readout, Readout) and bool(readout.output.weight.any())
        is_first_stage = stages[0].fraction and not any(
            stage.objective.is_prepared() for stage in stages
        )
        if self._config.is_short_run and has_trained_readout and is_first_stage:
            # A short run from a distilled model could not relearn its readout, so it keeps it.
            stages = [Stage(self._info_nce, 1.0)]
        return StageSchedule(stages, self._config.optimiser.warmup_share)

    def prepare(self) -> None:
        """Copy the training audio to the device, if it recurs and fits."""
        byte_count = self._training_sampler.sample_count * torch.float32.itemsize
        if self._may_preload and byte_count <= get_preload_capacity(self.device):
            self._batch_sampler = DeviceWindowSampler(self._training_sampler, self.device)

    def change_stage(self) -> bool:
        """Switch to the objective that is due, preparing it on rank 0 unless it was restored."""
        self._schedule.advance(self.progress)
        if self._schedule.objective is self._objective:
            return False
        self._objective = self._schedule.objective
        if not self._objective.is_prepared():
            self.module.load_state_dict(run_on_rank_zero(self._prepare_objective))
        return True

    def _prepare_objective(self) -> dict[str, Tensor]:
        self._objective.prepare(self._training_sampler)
        return {name: tensor.cpu() for name, tensor in self.module.state_dict().items()}

    def get_stage_progress(self, progress: float) -> float:
        """Give each stage its own learning rate schedule."""
        return self._schedule.get_stage_progress(progress)

    def batch(self, step: int) -> WindowBatch:
        """Load the current objective's batch, from a generator seeded by (seed, step, rank)."""
        rng = create_rank_rng(_TRAINING_STREAM, step, self._config.seed)
        batch = self._objective.sample_batch(self._batch_sampler, rng)
        if not self._augment:
            return batch
        # The user's function takes NumPy arrays, so here the built-in transforms run on the CPU.
        batch = self.transform_batch(batch)
        windows = batch.samples.numpy().copy()
        for window in windows:
            augmented = np.asarray(self._augment(window, rng), np.float32)
            if augmented.shape != window.shape:
                raise ConfigError(
                    f"augment must keep the shape {window.shape}, but returned {augmented.shape}."
                )
            window[:] = augmented
        return batch._replace(samples=torch.from_numpy(windows))

    def transform_batch(self, batch: WindowBatch) -> WindowBatch:
        """Apply the batch's pending augmentation."""
        if batch.augmentation is None:
            return batch
        samples = self._batch_sampler.load_rows(batch.samples, self._objective.source_length)
        return self._objective.augment_batch(batch._replace(samples=samples))

    def loss_and_metrics(self, batch: WindowBatch) -> dict[str, Tensor]:
        """Return the current objective's metrics, with the user-defined terms added."""
        return self._compute_metrics(self._objective, batch)

    def _compute_metrics(self, objective: Objective, batch: WindowBatch) -> dict[str, Tensor]:
        if not objective.uses_encoder:
            return objective.compute_losses(batch.samples, batch.targets)
        unscored_frame_count = 0 if self._losses else objective.unscored_frame_count
        encoded = self.model.encode(batch.samples, self.dtype, unscored_frame_count)
        metrics = objective.compute_losses(encoded, batch.targets)
        for name, term in self._losses.items():
            value = metrics[f"loss_{name}"] = term(Encoded(*(tensor.float() for tensor in encoded)))
            metrics["objective"] = metrics.get("objective", metrics["loss"]) + value
        return metrics

    @cached_property
    def _validation_batches(self) -> list[WindowBatch]:
        """Loaded once, because decoding them takes longer than scoring them on a GPU."""
        rng, sampler = np.random.default_rng([_VALIDATION_STREAM]), self._validation_sampler
        return [
            move_batch(self._info_nce.sample_batch(sampler, rng, augment=False), self.device)
            for _ in range(VALIDATION_BATCH_COUNT)
        ]

    @torch.no_grad()
    def validate(self, step: int) -> dict[str, float]:
        """Return the InfoNCE metrics on fixed validation windows, without augmentation."""
        rows = [self._compute_metrics(self._info_nce, batch) for batch in self._validation_batches]
        metrics = average_metrics(rows)
        if metrics["bound"] < CHANCE_BOUND and not self._has_warned_at_chance:
            self._has_warned_at_chance = True
            chance_loss = math.log(self._config.batch.candidate_count)
            uses_muon = self._config.optimiser.optimiser == "muon"
            logger.warning(
                f"At step {step} the model is still at chance on the validation audio (loss "
                f"{metrics['loss']:.2f}, chance {chance_loss:.2f}). If "
                "this persists, check the audio and train for longer"
                + ("." if uses_muon else ", or try --preset small.")
            )
        return metrics

    def save_weights(self, path: Path) -> None:
        """Save the model alone, without the teacher or user-defined modules."""
        self.model.save(path)
