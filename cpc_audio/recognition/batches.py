"""Training batches: complete utterances of similar length, augmented independently."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from cpc_audio.cache.audio import AudioCache
from cpc_audio.data.augmentation import Augmentation, Augmenter, stack_rows
from cpc_audio.data.windows import UnreadableFiles
from cpc_audio.errors import AudioError
from cpc_audio.models.base import FeatureModel
from cpc_audio.recognition.settings import CTCConfig
from cpc_audio.recognition.text import Alphabet, count_min_outputs
from cpc_audio.recognition.utterances import Utterance
from cpc_audio.runtime.distributed import create_rank_rng, get_rank, get_world_size

_EPOCH_STREAM, _AUGMENTATION_STREAM = 0, 1  # seeds of independent random streams


class Batch(NamedTuple):
    """Zero-padded utterances. The tensors without a stated shape are (batch,)."""

    samples: Tensor
    """(batch, samples)."""
    sample_counts: Tensor
    """The length of each row once `augmentation` is applied."""
    labels: Tensor
    """(batch, the largest label count)."""
    label_counts: Tensor
    corpus_indices: Tensor
    augmentation: Augmentation | None
    """What remains to be applied to `samples`, on the training device."""
    step: int
    epoch: int
    """The number of complete passes over the training utterances before this batch."""


class BatchSampler:
    """Loads every utterance once per epoch. Under torchrun, the ranks take alternate batches.

    Args:
        utterances: The training utterances.
        alphabet: Encodes their transcripts.
        model: Provides the sample rate and the hop.
        config: The run's configuration.
        unreadable: Collects the recordings that fail to decode.
    """

    def __init__(
        self,
        utterances: Sequence[Utterance],
        alphabet: Alphabet,
        model: FeatureModel,
        config: CTCConfig,
        unreadable: UnreadableFiles,
    ) -> None:
        self._utterances, self._alphabet, self._unreadable = utterances, alphabet, unreadable
        self._config, self._sample_rate = config, model.sample_rate
        self._output_length = config.model.stride * model.hop
        self._augmenter = Augmenter(equaliser_db=config.batch.equaliser_db)
        self._lengths = np.array([utterance.recording.length for utterance in utterances])
        self._audio_cache = AudioCache()
        self._get_epoch = functools.lru_cache(4)(self._plan_epoch)

    def get_seconds_per_step(self, shard_count: int = 1) -> float:
        """Return the mean duration of a batch that is divided into `shard_count` shards."""
        return (
            float(self._lengths.sum()) / self._sample_rate / len(self._get_epoch(0, shard_count)[0])
        )

    def _plan_epoch(self, epoch: int, shard_count: int) -> tuple[list[np.ndarray], np.ndarray]:
        """Return each batch's utterance indices, and all lengths after speed perturbation."""
        config = self._config.batch
        rng = np.random.default_rng([_EPOCH_STREAM, epoch, self._config.seed])
        perturbations = rng.uniform(-1, 1, len(self._lengths))
        lengths = (self._lengths / np.exp(perturbations * config.speed_change)).astype(np.int64)
        target_size = config.batch_seconds * self._sample_rate
        boundaries = _find_batch_boundaries(np.sort(self._lengths), target_size, shard_count)
        batches = np.split(np.lexsort((perturbations, lengths)), boundaries)
        return [batches[index] for index in rng.permutation(len(batches))], lengths

    def load_batch(self, step: int, shard_index: int = 0, shard_count: int = 1) -> Batch:
        """Return the batch of `step`, or one of its `shard_count` equal shards."""
        position, examples = step * get_world_size() + get_rank(), list[tuple]()
        while not examples:  # `UnreadableFiles.add` raises if too many recordings fail
            epoch, batch_index = divmod(position, len(self._get_epoch(0, shard_count)[0]))
            batches, epoch_lengths = self._get_epoch(epoch, shard_count)
            indices = batches[batch_index]
            for index in indices[shard_index % len(indices) :: shard_count].tolist():
                corpus_index, recording, text = self._utterances[index]
                try:
                    samples = self._audio_cache.read(corpus_index, recording.read)
                except AudioError as error:
                    self._unreadable.add(corpus_index, error)
                    continue
                classes = self._alphabet.encode(text)
                length = max(epoch_lengths[index], count_min_outputs(classes) * self._output_length)
                examples.append((samples, int(length), torch.tensor(classes), corpus_index))
            position += 1
        waveforms, lengths, labels, corpus_indices = map(list, zip(*examples, strict=True))
        source_lengths, augmentation = list(map(len, waveforms)), None
        if not self._config.model.frozen:
            rng = create_rank_rng(_AUGMENTATION_STREAM, step, shard_index, self._config.seed)
            augmentation = self._augmenter.sample(source_lengths, lengths, rng)
        return Batch(
            stack_rows(waveforms, max(source_lengths)),
            torch.tensor(lengths if augmentation else source_lengths),
            pad_sequence(labels, batch_first=True),
            torch.tensor(list(map(len, labels))),
            torch.tensor(corpus_indices),
            augmentation,
            step,
            epoch,
        )


def _find_batch_boundaries(lengths: np.ndarray, target_size: float, shard_count: int) -> list[int]:
    """Split ascending `lengths` into batches whose padded size is closest to `target_size`."""
    boundaries = [0]
    for index, length in enumerate(lengths.tolist()):
        size = index - boundaries[-1]
        if size and size % shard_count == 0 and (size + shard_count / 2) * length > target_size:
            boundaries.append(index)
    return boundaries[1:]
