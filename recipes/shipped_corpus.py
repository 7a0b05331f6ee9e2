"""Selecting and trimming the recordings on which the shipped models are trained."""

import logging
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import soundfile

from cpc_audio import AudioError, find_audio
from cpc_audio.audio.decoding import read_blocks
from cpc_audio.audio.resampling import Samples, resample
from cpc_audio.frames import HOP, SAMPLE_RATE
from cpc_audio.labels.tables import write_table
from cpc_audio.runtime.prefetch import count_cores

logger = logging.getLogger("cpc_audio.recipes.shipped_corpus")

MIN_DYNAMIC_RANGE_DB = 30.0
MIN_SECONDS = 2.0
LIBRISPEECH_SPEEDS = (0.9, 1, 1.1)
"""Triples the weight of the cleanest corpus, whose recordings differ mainly by speaker."""
_SPEECH_RANGE_DB = 20.0  # frames this close to the loud frames' level count as speech
_MARGIN_FRAMES = 20


def trim_recording(samples: Samples) -> Samples | None:
    """Remove the pauses at both ends of 16 kHz `samples`. Return None if noisy or too short."""
    if len(samples) < MIN_SECONDS * SAMPLE_RATE:
        return None
    levels = 10 * np.log10(samples[: len(samples) // HOP * HOP].reshape(-1, HOP).var(1) + 1e-12)
    quiet_level, loud_level = np.percentile(levels, [5, 95])
    if loud_level - quiet_level < MIN_DYNAMIC_RANGE_DB:
        return None
    # The median filter keeps the click of a recording button from counting as speech.
    smoothed = np.median(np.lib.stride_tricks.sliding_window_view(np.pad(levels, 7, "edge"), 15), 1)
    if not len(speech := np.flatnonzero(smoothed > loud_level - _SPEECH_RANGE_DB)):
        return None
    start, stop = max(0, int(speech[0]) - _MARGIN_FRAMES), int(speech[-1]) + _MARGIN_FRAMES
    trimmed = samples[start * HOP : stop * HOP]
    return trimmed if len(trimmed) >= MIN_SECONDS * SAMPLE_RATE else None


def write_recordings(
    sources: Sequence[Path], output_directory: Path, speeds: Sequence[float] = (1,)
) -> list[Path]:
    """Write each usable recording in `sources` as trimmed WAV files, once, and return their paths.

    Args:
        sources: Directories of audio. Files with the same name are one recording, because
            LibriSpeech's subsets overlap.
        output_directory: Receives one file for each recording and speed.
        speeds: The factors by which the recordings are sped up.
    """

    def write_recording(path: Path) -> None:
        try:
            trimmed = trim_recording(np.concatenate(list(read_blocks(path))))
        except AudioError as error:
            logger.warning(f"Skipping a file. {error}")
            return
        if trimmed is None:
            return
        for speed in speeds:
            samples = resample(trimmed, round(speed * SAMPLE_RATE))
            name = path.stem if speed == 1 else f"{path.stem}-x{speed}"
            normalised = samples * (0.9 / np.abs(samples).max())
            soundfile.write(output_directory / f"{name}.wav", normalised, SAMPLE_RATE)

    if not (marker := output_directory / ".done").exists():
        output_directory.mkdir(parents=True, exist_ok=True)
        paths = {path.stem: path for source in sources for path in find_audio(source)}
        with ThreadPoolExecutor(count_cores()) as pool:
            list(pool.map(write_recording, paths.values()))
        marker.touch()
    return sorted(output_directory.glob("*.wav"))


def write_corpus(librispeech: Sequence[Path], other: Sequence[Path], directory: Path) -> Path:
    """Write the training audio below `directory`, and return the path of its table."""
    read_speech = write_recordings(librispeech, directory / "librispeech", LIBRISPEECH_SPEEDS)
    rows = [(path, path.stem.split("-")[0]) for path in read_speech]
    # Most of these clips have no known speaker, so each counts as its own.
    rows += [(path, path.stem) for path in write_recordings(other, directory / "other")]
    cells = [(path.relative_to(directory).as_posix(), speaker) for path, speaker in rows]
    write_table(table := directory / "recordings.csv", [("path", "speaker"), *cells])
    return table
