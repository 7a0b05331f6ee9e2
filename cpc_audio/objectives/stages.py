"""The interface of a training objective, and the schedule that runs objectives in sequence."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

from numpy.random import Generator
from numpy.typing import NDArray
from torch import Tensor

from cpc_audio.config import Config
from cpc_audio.data.augmentation import Augmentation, Augmenter, apply_augmentation
from cpc_audio.data.windows import WindowSampler

_ORIGINAL_SPEED_PROBABILITY = 0.3
_CALIBRATION_WINDOWS_PER_MINUTE = 300


class WindowBatch(NamedTuple):
    """A batch of training windows."""

    samples: Tensor
    """From `WindowSampler.stack_windows`. After augmentation, (batch, 160 x frames + margins)."""
    augmentation: Augmentation | None
    """The augmentation that has yet to be applied to `samples`."""
    targets: Any
    """Whatever else the objective's loss needs, with the examples on axis 0."""


def sample_mixed_speed_lengths(
    augmenter: Augmenter, length: int, count: int, rng: Generator
) -> NDArray:
    """Call `Augmenter.sample_source_lengths`, but keep the original speed for some of the rows."""
    source_lengths = augmenter.sample_source_lengths(length, count, rng)
    source_lengths[rng.random(count) < _ORIGINAL_SPEED_PROBABILITY] = length
    return source_lengths


def count_calibration_windows(config: Config) -> float:
    """Return how many windows `Objective.prepare` may use, so that it does not dominate the run."""
    budget = config.budget
    if budget.steps:
        return config.batch.batch_size * budget.steps / 8
    return _CALIBRATION_WINDOWS_PER_MINUTE * (budget.minutes or 0)


class Objective(ABC):
    """The batches and the loss of one training stage.

    Attributes:
        source_length: The width of a batch's samples before augmentation.
        unscored_frame_count: The number of final frames whose context the loss does not use.
        uses_encoder: Whether `compute_losses` takes the `Encoded` batch, and not its samples.
    """

    source_length: int
    unscored_frame_count: int = 0
    uses_encoder: bool = True

    @abstractmethod
    def sample_batch(self, sampler: WindowSampler, rng: Generator) -> WindowBatch:
        """Load a batch from `sampler`, using only `rng` for randomness."""

    def augment_batch(self, batch: WindowBatch) -> WindowBatch:
        """Apply the pending augmentation to a batch of samples, on their device."""
        assert batch.augmentation
        samples = apply_augmentation(batch.samples, batch.augmentation)
        return WindowBatch(samples, None, batch.targets)

    @abstractmethod
    def compute_losses(self, inputs: Any, targets: Any, /) -> dict[str, Tensor]:
        """Return scalar metrics for a batch, as `Task.loss_and_metrics` does."""

    def prepare(self, sampler: WindowSampler) -> None:  # noqa: B027
        """Set up state on rank 0 when the stage starts. Keep it in the task's module."""

    def is_prepared(self) -> bool:
        """Return whether a restored checkpoint was written after `prepare`."""
        return False


class Stage(NamedTuple):
    """An objective, and the fraction of the budget for which it is trained."""

    objective: Objective
    fraction: float


class StageSchedule:
    """Tracks the current stage. Create it after restoring the checkpoint.

    Args:
        stages: The stages in order. Their fractions sum to 1.
        warmup_fraction: The part of the learning rate schedule that later stages skip.
    """

    def __init__(self, stages: Sequence[Stage], warmup_fraction: float) -> None:
        self._stages, self._warmup_fraction = stages, warmup_fraction
        self._starts = [0.0, *itertools.accumulate(stage.fraction for stage in stages[:-1])]
        # A resumed run never returns to an earlier stage, even if its budget has grown.
        prepared = [index for index, stage in enumerate(stages) if stage.objective.is_prepared()]
        self._index = max(prepared, default=0)

    @property
    def objective(self) -> Objective:
        """The objective of the current stage."""
        return self._stages[self._index].objective

    def advance(self, progress: float) -> None:
        """Move to the stage that is due at `progress`, the fraction of the budget used."""
        self._index = max(self._index, sum(progress >= start for start in self._starts) - 1)

    def get_stage_progress(self, progress: float) -> float:
        """Map the run's `progress` to a position in the current stage's learning rate schedule."""
        position = (progress - self._starts[self._index]) / self._stages[self._index].fraction
        return max(position, self._warmup_fraction) if self._index else position
