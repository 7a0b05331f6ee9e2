"""The two aligners, with one interface: pocketsphinx for English, and a trained CTC recogniser."""

from importlib.util import find_spec
from pathlib import Path

import numpy as np

from cpc_audio.alignment.sphinx import Boundary, Tiers
from cpc_audio.alignment.workers import WorkerExitError, WorkerPool
from cpc_audio.corpus.recordings import Recording
from cpc_audio.errors import AudioError, DataError, ModelError, UserError
from cpc_audio.frames import HOP, SAMPLE_RATE
from cpc_audio.labels.phones import SILENCE
from cpc_audio.labels.transcripts import split_words
from cpc_audio.runtime.prefetch import count_cores

MAX_MINUTES = 30
_MIN_FRAMES_PER_WORD = 3  # The minimum duration of a pocketsphinx phone.
_PEAK_AMPLITUDE = 8_192


class SkippedRecordingError(DataError):
    """A readable recording cannot be aligned. This is reported, but does not fail the command."""

    def __init__(self, recording: Recording, reason: str) -> None:
        super().__init__(f"Skipped {recording}: {reason}")


class SphinxAligner:
    """Aligns English with pocketsphinx, in `jobs` processes or by default one per CPU core.

    Raises:
        ModelError: pocketsphinx is not installed.
    """

    name = "pocketsphinx en-us"
    language = "English"
    sample_rate = SAMPLE_RATE
    split_words = staticmethod(split_words)

    def __init__(self, jobs: int | None) -> None:
        if not find_spec("pocketsphinx"):
            raise ModelError(
                "Aligning English requires pocketsphinx. Run `pip install pocketsphinx`, which "
                "needs a C compiler, or pass --model with a recogniser from `cpc-audio ctc`."
            )
        self.thread_count, self._pool = jobs or count_cores(), WorkerPool()

    def align(self, recording: Recording, words: list[str]) -> Tiers | None:
        """Return the tiers of `recording`, or None if `words` does not match its audio.

        Raises:
            SkippedRecordingError: The recording is silent or longer than `MAX_MINUTES`.
            UserError: The recording cannot be decoded, or the worker exited.
        """
        if recording.length > MAX_MINUTES * 60 * SAMPLE_RATE:
            raise SkippedRecordingError(
                recording, f"it is longer than {MAX_MINUTES} minutes. Split it into segments."
            )
        if len(words) * _MIN_FRAMES_PER_WORD > recording.length // HOP:
            return None
        samples = recording.read()
        if not (peak := float(np.abs(samples).max())):
            raise SkippedRecordingError(recording, "it is silent. Check the file and --channel.")
        # Peak normalisation handles both very quiet and clipped audio.
        pcm = np.rint(samples / peak * _PEAK_AMPLITUDE).astype(np.int16).tobytes()
        try:
            return self._pool.align(pcm, words)
        except WorkerExitError as error:
            raise UserError(
                f"The aligner process exited on {recording} ({error}). If it ran out of memory, "
                "lower --jobs."
            ) from None

    def close(self) -> None:
        """Stop the worker processes."""
        self._pool.close()


class CtcAligner:
    """Aligns in this process, on `device`, with the recogniser of the `ctc` run `model`."""

    language = "the recogniser's language"
    thread_count = 1

    def __init__(self, model: str | Path, device: str) -> None:
        from cpc_audio.recognition.aligner import Aligner

        self._aligner = Aligner(model, device)
        self.name, self.split_words = f"ctc {self._aligner.fingerprint}", self._aligner.split_words
        self.sample_rate = self._aligner.sample_rate

    def align(self, recording: Recording, words: list[str]) -> Tiers | None:
        """Return the tiers of `recording`, or None if it is too short for `words`.

        Raises:
            SkippedRecordingError: The recording exceeds the recogniser's alignment size limit.
            AudioError: The recording cannot be decoded.
        """
        try:
            intervals = self._aligner.align(recording.read_blocks(), recording.length, words)
        except AudioError:
            raise
        except UserError as error:
            raise SkippedRecordingError(recording, str(error)) from None
        if intervals is None:
            return None
        tiers, frame_rate = {}, self.sample_rate / HOP
        for name, tier in intervals.items():
            pause_label = SILENCE if name == "phones" else ""
            labels = {0: pause_label}
            for start, stop, text in tier:
                labels |= {round(start * frame_rate): text, round(stop * frame_rate): pause_label}
            boundaries = map(Boundary._make, sorted(labels.items()))
            tiers[name] = [item for item in boundaries if item.frame < recording.length // HOP]
        return tiers

    def close(self) -> None:
        """Do nothing: this aligner has no worker processes."""
