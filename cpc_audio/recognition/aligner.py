"""CTC forced alignment. This is the only module that imports torchaudio."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor

from cpc_audio.audio.resampling import Samples
from cpc_audio.errors import DataError, UserError
from cpc_audio.inference.batching import AudioSource
from cpc_audio.labels.textgrids import Interval
from cpc_audio.recognition.recogniser import load_recogniser
from cpc_audio.recognition.text import BLANK, count_min_outputs

MAX_TRELLIS_SIZE = 10**9
"""Outputs times states, at about one byte each. This is about 15 minutes of read speech."""
# CTC emits each symbol as a short spike within its duration.
_MAX_GAP_SECONDS = 0.24  # a longer gap between two words is a pause
_PADDING_SECONDS = 0.04, 0.08  # before and after a word, next to a pause

_Span = Sequence[int]
"""A start frame and a stop frame."""


class Aligner:
    """Aligns transcripts to audio with a recogniser.

    Args:
        model: A `ctc` run directory or its weights file.
        device: The device that runs the recogniser.

    Raises:
        UserError: If the recogniser or torchaudio cannot be loaded.
    """

    def __init__(self, model: str | Path, device: str = "cpu") -> None:
        self._recogniser = load_recogniser(model, device)
        self._alphabet = self._recogniser.alphabet
        self.sample_rate = self._recogniser.model.sample_rate
        self._forced_align = _import_forced_align()
        self.fingerprint = self._recogniser.fingerprint()

    def split_words(self, text: str) -> list[str]:
        """Return the words or phones of `text`, with the recogniser's normalisation."""
        return self._alphabet.normalise(text).split()

    def align(
        self, blocks: Iterable[Samples], sample_count: int, words: Sequence[str]
    ) -> dict[str, list[Interval]] | None:
        """Align one recording. A symbol that is not in the alphabet matches any symbol.

        Args:
            blocks: The recording's samples at the recogniser's sample rate.
            sample_count: The total length of `blocks`.
            words: The transcript, as returned by `split_words`.

        Returns:
            The tiers `words` and `characters`, or `phones` for a phone recogniser. None if the
            recording has too few outputs for the transcript.

        Raises:
            AudioError: If the recording cannot be decoded.
            DataError: If the trellis would exceed `MAX_TRELLIS_SIZE`.
        """
        alphabet, stride = self._alphabet, self._recogniser.head.stride
        model = self._recogniser.model
        frame_count, wildcard = model.count_frames(sample_count), len(alphabet.symbols) + 1
        labels = [alphabet.classes.get(s, wildcard) for s in alphabet.split(" ".join(words))]
        if not 0 < count_min_outputs(labels) <= frame_count // stride:
            return None
        if frame_count // stride * 2 * len(labels) > MAX_TRELLIS_SIZE:
            raise DataError(
                f"{frame_count / model.frame_rate / 60:.0f} minutes with {len(labels)} symbols "
                "exceed the alignment size limit. List shorter segments in a table with path, "
                "start, end and text columns."
            )
        scores = self._score_classes(AudioSource(sample_count, blocks), sorted({BLANK, *labels}))
        columns = torch.tensor(labels).unique(return_inverse=True)[1] + 1
        path = self._forced_align(scores[None], columns[None], blank=BLANK)[0][0]
        run_labels, run_lengths = path.unique_consecutive(return_counts=True)
        stops = run_lengths.cumsum(0) * stride
        runs = torch.stack([stops - run_lengths * stride, stops.clamp(max=frame_count)], 1)
        spikes = runs[run_labels != BLANK].tolist()
        if alphabet.kind == "phones":
            spans = _expand_spans(spikes, frame_count, model.frame_rate)
            return {"phones": _create_intervals(spans, words, model.frame_rate)}
        return _create_word_tiers(spikes, words, frame_count, model.frame_rate)

    def _score_classes(self, source: AudioSource, classes: list[int]) -> Tensor:
        """Return (outputs, len(classes)). Dropping the other classes bounds the memory."""
        chunks = []
        for chunk, array in self._recogniser.create_runner().compute_log_probabilities([source]):
            if chunk.error:
                raise chunk.error
            scores = torch.from_numpy(array)
            wildcard_scores = scores[:, BLANK + 1 :].amax(1, keepdim=True)
            chunks.append(torch.cat([scores, wildcard_scores], 1)[:, classes])
        return torch.cat(chunks)


def _create_word_tiers(
    spikes: list[_Span], words: Sequence[str], frame_count: int, frame_rate: float
) -> dict[str, list[Interval]]:
    """Build both tiers from the spike of every character, including the spaces."""
    offsets = itertools.accumulate((len(word) + 1 for word in words), initial=0)
    word_spikes = [spikes[start : stop - 1] for start, stop in itertools.pairwise(offsets)]
    word_spans = _expand_spans(
        [(spans[0][0], spans[-1][1]) for spans in word_spikes], frame_count, frame_rate
    )
    characters = []
    for word, spans, (start, stop) in zip(words, word_spikes, word_spans, strict=True):
        boundaries = [start, *(span[0] for span in spans[1:]), stop]
        characters += _create_intervals(itertools.pairwise(boundaries), word, frame_rate)
    return {"words": _create_intervals(word_spans, words, frame_rate), "characters": characters}


def _expand_spans(spans: Sequence[_Span], frame_count: int, frame_rate: float) -> list[_Span]:
    """Extend adjacent spans to their midpoint, or by a fixed padding next to a pause."""
    left_padding, right_padding = (round(seconds * frame_rate) for seconds in _PADDING_SECONDS)
    max_gap = round(_MAX_GAP_SECONDS * frame_rate)
    starts, stops = [max(0, spans[0][0] - left_padding)], []
    for (_, stop), (start, _) in itertools.pairwise(spans):
        is_pause, midpoint = start - stop > max_gap, (stop + start) // 2
        stops.append(stop + right_padding if is_pause else midpoint)
        starts.append(start - left_padding if is_pause else midpoint)
    stops.append(min(frame_count, spans[-1][1] + right_padding))
    return list(zip(starts, stops, strict=True))


def _create_intervals(
    spans: Iterable[_Span], texts: Iterable[str], frame_rate: float
) -> list[Interval]:
    return [
        Interval(start / frame_rate, stop / frame_rate, text)
        for (start, stop), text in zip(spans, texts, strict=True)
    ]


def _import_forced_align() -> Callable[..., tuple[Tensor, Tensor]]:
    try:
        from torchaudio.functional import forced_align
    except (ImportError, OSError, RuntimeError) as error:
        raise UserError(
            f"Aligning with a recogniser needs torchaudio, which failed to import with PyTorch "
            f"{torch.__version__} ({error}). Install both from the same index; for the CPU, run "
            "`pip install --force-reinstall --no-deps torchaudio --index-url "
            "https://download.pytorch.org/whl/cpu`."
        ) from None
    return forced_align
