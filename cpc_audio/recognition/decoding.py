"""Streaming CTC decoders: greedy, and prefix beam search. This module does not import torch.

The words do not depend on how the log-probabilities are divided into chunks.
"""

import math
import os
import unicodedata
from abc import ABC, abstractmethod
from bisect import bisect_left
from collections import defaultdict, deque
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np

from cpc_audio.audio.resampling import Samples
from cpc_audio.recognition.language_model import MAX_CACHE_ENTRIES, LanguageModel, State
from cpc_audio.recognition.text import BLANK, Alphabet

_COMMIT_INTERVAL_SECONDS = 0.25
_MAX_UNDECIDED_SECONDS = 1.5  # then a symbol of the best hypothesis is final
_PAUSE_SECONDS = 1.0  # this long without a symbol ends the sentence
_MAX_WORD_SECONDS = 2.0  # a longer word, as in a script without spaces, is returned in parts
_MIN_LOG_PROBABILITY = -80.0  # keeps the sum over the beam above zero
# A full beam skips extensions below this fraction of its worst score.
_FULL_BEAM_SLACK = math.exp(-0.5)


class _TimedText(NamedTuple):
    text: str
    start: float
    end: float


class Word(_TimedText):
    """A word or phone: the tuple (`text`, `start`, `end`), with times in seconds.

    Attributes:
        confidence: 0 to 1. It increases with the mean score of the word's symbols: their acoustic
            log-probabilities and, in a beam search, the language model's terms.
        is_continuation: Whether it follows the previous word without a space.
    """

    confidence: float = 1.0
    is_continuation: bool = False

    def to_json(self) -> dict[str, Any]:
        """Return `text`, `start`, `end` and `confidence`."""
        return self._asdict() | {"confidence": round(self.confidence, 3)}


def join_words(words: Iterable[Word]) -> str:
    """Return the transcript that consists of `words`."""
    return "".join(" " * (not word.is_continuation) + word.text for word in words).lstrip(" ")


class Decoder(ABC):
    """Turns the log-probabilities of one recording into words.

    A word lasts from the first output of its first symbol to the last output of its last.

    Args:
        alphabet: The symbols of the classes.
        stride: Frames per output.
        frame_rate: Frames per second.
    """

    def __init__(self, alphabet: Alphabet, stride: int, frame_rate: float) -> None:
        self._alphabet, self._stride, self._frame_rate = alphabet, stride, frame_rate
        self._output_count, self._frame_count = 0, math.inf
        self._completed: list[Word] = []
        self._symbols: list[tuple[int, int, int, float]] = []
        """Of the current word: each class, first output, stop output and log-score."""
        self._is_continuation = False

    def push(self, log_probabilities: Samples) -> list[Word]:
        """Consume (outputs, classes) log-probabilities, and return the words they complete."""
        self._consume(log_probabilities)
        words, self._completed = self._completed, []
        return words

    def flush(self, log_probabilities: Samples, frame_count: int) -> list[Word]:
        """Consume the last outputs of a recording of `frame_count` frames, and return the rest."""
        self._frame_count = frame_count
        self._consume(log_probabilities)
        self._finish()
        return self._completed

    @abstractmethod
    def _consume(self, log_probabilities: Samples) -> None: ...

    @abstractmethod
    def _finish(self) -> None: ...

    @abstractmethod
    def _compute_confidence(self, scores: Sequence[float]) -> float:
        """Map the log-scores of the word that is ending to a value from 0 to 1."""

    def _add_symbol(self, label: int, start: int, stop: int, score: float) -> None:
        is_space = self._alphabet.symbols[label - 1] == " "
        if not is_space:
            self._symbols.append((label, start, stop, score))
        if is_space or self._alphabet.kind == "phones":
            self._end_word()

    def _end_word(self, *, is_continued: bool = False) -> None:
        if self._symbols:
            labels, starts, stops, scores = zip(*self._symbols, strict=True)
            word = Word(
                unicodedata.normalize(
                    "NFC", "".join(self._alphabet.symbols[i - 1] for i in labels)
                ),
                starts[0] * self._stride / self._frame_rate,
                min(stops[-1] * self._stride, self._frame_count) / self._frame_rate,
            )
            word.confidence = self._compute_confidence(scores)
            word.is_continuation = self._is_continuation
            self._completed.append(word)
        self._symbols, self._is_continuation = [], is_continued


class GreedyDecoder(Decoder):
    """Takes the most probable class of each output, then removes repeats and blanks."""

    _label, _start, _peak = BLANK, 0, 0.0  # the current run of equal classes

    def _consume(self, log_probabilities: Samples) -> None:
        space = self._alphabet.classes.get(" ")
        labels, maxima = log_probabilities.argmax(1).tolist(), log_probabilities.max(1).tolist()
        for label, log_probability in zip(labels, maxima, strict=True):
            if label != self._label:
                self._end_run()
                self._label, self._start, self._peak = label, self._output_count, log_probability
                if label == space:
                    self._end_word()
            self._peak = max(self._peak, log_probability)
            self._output_count += 1

    def _end_run(self) -> None:
        if self._label != BLANK:
            self._add_symbol(self._label, self._start, self._output_count, self._peak)

    def _finish(self) -> None:
        self._end_run()
        self._end_word()

    def _compute_confidence(self, scores: Sequence[float]) -> float:
        return math.exp(fmean(scores))


@dataclass(frozen=True)
class Pruning:
    """What the beam search discards after each output.

    Of the hypotheses with one language model state, only the best is kept (recombination).

    Attributes:
        width: The maximum number of hypotheses.
        beam_threshold: The maximum log-score difference from the best hypothesis.
        symbol_threshold: The maximum log-probability difference of a symbol from the best class.
        symbol_count: The maximum number of symbols that are tried per output.
    """

    width: int = 16
    beam_threshold: float = 7.0
    symbol_threshold: float = 5.5
    symbol_count: int = 10


class TransitionCache(dict[tuple[State, int], tuple[float, State]]):
    """Maps (state, class) to the exponential of the language model's score, and the next state.

    The decoders of all recordings share one cache, whose size is bounded.
    """

    def __init__(self, language_model: LanguageModel) -> None:
        super().__init__()
        self.language_model = language_model

    def __missing__(self, key: tuple[State, int]) -> tuple[float, State]:
        if len(self) >= MAX_CACHE_ENTRIES:
            self.clear()
        score, state = self.language_model.score(*key)
        transition = self[key] = math.exp(score), state
        return transition


_Hypothesis = tuple[float, str, float, float, State, tuple[int, ...]]
"""Total score; uncommitted classes as code points; scores of the paths that end in a blank and in
a symbol; language model state; first output of each uncommitted class. A plain tuple is fastest.
"""


class BeamDecoder(Decoder):
    """CTC prefix beam search (Hannun et al., 2014), with bounded delay and memory.

    Scores are probabilities relative to the best hypothesis, which avoids a logarithm per sum.
    Paths that differ only in leading, trailing or repeated spaces have the same transcript.

    Args:
        transitions: The language model.
        stride: Frames per output.
        frame_rate: Frames per second.
        pruning: None keeps every hypothesis, which is exact but takes exponential time.
    """

    def __init__(
        self,
        transitions: TransitionCache,
        stride: int,
        frame_rate: float,
        pruning: Pruning | None = Pruning(),
    ) -> None:
        self._transitions, self._model = transitions, transitions.language_model
        super().__init__(self._model.alphabet, stride, frame_rate)
        self._pruning = pruning
        self._commit_interval, self._max_undecided, self._pause_length, self._max_word_length = (
            math.ceil(seconds * frame_rate / stride)
            for seconds in (
                _COMMIT_INTERVAL_SECONDS,
                _MAX_UNDECIDED_SECONDS,
                _PAUSE_SECONDS,
                _MAX_WORD_SECONDS,
            )
        )
        self._recent: deque[Any] = deque()
        """The class probabilities of the outputs that uncommitted symbols may occupy."""
        self._committed_stop = 0
        self._start_sentence()

    def _start_sentence(self) -> None:
        self._beam: list[_Hypothesis] = [(1.0, "", 1.0, 0.0, self._model.initial_state, ())]
        self._has_committed, self._committed_state = False, self._model.initial_state

    def _consume(self, log_probabilities: Samples) -> None:
        probabilities = np.exp(np.maximum(log_probabilities, _MIN_LOG_PROBABILITY))
        ranking = np.argsort(-probabilities[:, 1:], axis=1) + 1
        floors: np.ndarray = np.zeros(len(probabilities))
        if self._pruning:
            ranking = ranking[:, : self._pruning.symbol_count]
            floors = probabilities.max(1) * math.exp(-self._pruning.symbol_threshold)
        counts = (np.take_along_axis(probabilities, ranking, 1) >= floors[:, None]).sum(1)
        for row, labels, count in zip(
            probabilities, ranking.tolist(), counts.tolist(), strict=True
        ):
            self._recent.append(row)
            self._advance(row.data, labels[:count])
            self._output_count += 1
            if self._pruning and not self._output_count % self._commit_interval:
                self._commit_decided_symbols()

    def _advance(self, probabilities: Any, labels: list[int]) -> None:
        """Extend the beam by one output. `labels` are in order of descending probability."""
        space, transitions, pruning = self._model.space, self._transitions, self._pruning
        blank = probabilities[BLANK]
        blank_or_space = blank + probabilities[space] if space else blank
        # By prefix: [blank score, symbol score, state, starts].
        extended: dict[str, list[Any]] = {
            prefix: [total * blank_or_space, 0.0, state, starts]
            if state[0] == space
            else [total * blank, non_blank * probabilities[state[0]], state, starts]
            for total, prefix, _, non_blank, state, starts in self._beam
        }
        ratio = min_ratio = math.exp(-pruning.beam_threshold) if pruning else 0.0
        if pruning and len(self._beam) == pruning.width:
            # An extension far below the worst hypothesis would not survive, so it is not scored.
            ratio = max(ratio, self._beam[-1][0] * _FULL_BEAM_SLACK)
        floor = ratio * sum(extended[self._beam[0][1]][:2])
        max_factor, output = math.exp(self._model.weights.symbol_bonus), (self._output_count,)
        for label in labels:
            probability, code_point = probabilities[label], chr(label)
            for total, prefix, blank_score, _, state, starts in self._beam:
                score = total * probability
                if score * max_factor < floor:
                    break
                if label == state[0]:
                    if label == space:
                        continue
                    score = blank_score * probability  # a repeat needs a blank before it
                factor, next_state = transitions[state, label]
                score *= factor
                if score < floor:
                    continue
                if score * ratio > floor:
                    floor = score * ratio
                if entry := extended.get(next_prefix := prefix + code_point):
                    if score > entry[0] + entry[1]:
                        entry[3] = starts + output
                    entry[1] += score
                else:
                    extended[next_prefix] = [0.0, score, next_state, starts + output]

        ranked = [(entry[0] + entry[1], prefix, entry) for prefix, entry in extended.items()]
        ranked.sort(key=itemgetter(0), reverse=True)
        scale, beam, states = 1 / ranked[0][0], self._beam[:0], set()
        width = pruning.width if pruning else 0
        for total, prefix, (blank_score, non_blank, state, starts) in ranked:
            if pruning:
                if total * scale < min_ratio or len(beam) == width:
                    break
                if state in states:
                    continue
                states.add(state)
            beam.append(
                (total * scale, prefix, blank_score * scale, non_blank * scale, state, starts)
            )
        self._beam = beam

    def _commit_decided_symbols(self) -> None:
        """Commit the symbols that all hypotheses share or that are overdue, or end the sentence."""
        _, prefix, blank_score, non_blank, _, starts = self._beam[0]
        is_emitting = non_blank > blank_score
        outputs_since_symbol = self._output_count - (starts[-1] if starts else self._committed_stop)
        horizon = self._output_count - self._max_undecided
        if (
            (starts or self._has_committed)
            and outputs_since_symbol >= self._pause_length
            and not is_emitting
        ):
            self._finish()
        else:
            shared = os.path.commonprefix([hypothesis[1] for hypothesis in self._beam])
            count = max(min(len(shared), len(prefix) - is_emitting), bisect_left(starts, horizon))
            self._commit(committed := prefix[:count], starts)
            self._beam = [
                (total, prefix[count:], blank_score, non_blank, state, starts[count:])
                for total, prefix, blank_score, non_blank, state, starts in self._beam
                if prefix.startswith(committed) and bisect_left(starts, horizon) <= count
            ]
        while len(self._recent) > self._max_undecided:
            self._recent.popleft()

    def _commit(self, prefix: str, starts: tuple[int, ...]) -> None:
        """Emit the classes of `prefix`. Each lasts while it is more probable than the blank."""
        offset, limits = self._output_count - len(self._recent), (*starts[1:], self._output_count)
        for label, start, limit in zip(map(ord, prefix), starts, limits, strict=False):
            start = min(max(start, self._committed_stop), self._output_count - 1)
            stop, peak = start + 1, self._recent[start - offset][label]
            while stop < limit and (row := self._recent[stop - offset])[label] > row[BLANK]:
                stop, peak = stop + 1, max(peak, row[label])
            is_overlong = self._symbols and start - self._symbols[0][1] >= self._max_word_length
            if is_overlong and unicodedata.category(self._alphabet.symbols[label - 1])[0] == "L":
                self._end_word(is_continued=True)
            score, next_state = self._model.score(self._committed_state, label)
            self._add_symbol(label, start, stop, math.log(peak) + score)
            self._committed_stop, self._has_committed = stop, True
            self._committed_state = next_state

    def _compute_confidence(self, scores: Sequence[float]) -> float:
        state, space = self._committed_state, self._model.space
        if space:  # the word model scores a word at the space after it
            scores = [*scores, self._model.score(state, space)[0]]
        return (1 + math.tanh(fmean(scores))) / 2

    def score_transcripts(self) -> dict[str, float]:
        """Return the relative score of each uncommitted transcript if the sentence ended now.

        A transcript is a string whose code points are class indices.
        """
        scores: dict[str, float] = defaultdict(float)
        for total, prefix, _, _, state, _ in self._beam:
            transcript = prefix.removesuffix(chr(self._model.space or BLANK))
            scores[transcript] += total * math.exp(self._model.score_end(state))
        return scores

    def _finish(self) -> None:
        scores = self.score_transcripts()
        best = max(scores, key=scores.__getitem__)
        variants = best, best + chr(self._model.space or BLANK)
        self._commit(best, next(entry[5] for entry in self._beam if entry[1] in variants))
        has_spaces = self._model.space or self._alphabet.kind == "phones"
        self._end_word(is_continued=not has_spaces)
        self._start_sentence()


def create_decoder(
    alphabet: Alphabet, transitions: TransitionCache | None, stride: int, frame_rate: float
) -> Decoder:
    """Return a beam search with the language model of `transitions`, or else a greedy decoder."""
    if transitions is None:
        return GreedyDecoder(alphabet, stride, frame_rate)
    return BeamDecoder(transitions, stride, frame_rate)
