"""Generates the benchmarks' inputs from the bundled synthetic speech and scikit-learn's digits."""

import csv
import os
import shutil
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import soundfile

from cpc_audio.frames import SAMPLE_RATE

SYNTHETIC = Path(__file__).resolve().parent.parent / "data" / "synthetic"
ALIGNMENTS = SYNTHETIC / "alignments"
IMAGE_SHAPE, GREY_LEVELS = (28, 28), 256
SEGMENT_SECONDS = 5
_SPEAKER_COUNT = 10
_FFMPEG_CODECS = {"m4a": "aac", "webm": "libopus"}


class CorpusSpec(NamedTuple):
    """A corpus of identical files: mono at 16 kHz, and stereo at any other rate."""

    file_count: int
    seconds: int
    rate: int = SAMPLE_RATE
    suffix: str = "flac"

    @property
    def total_seconds(self) -> int:
        """The duration of all files together."""
        return self.file_count * self.seconds

    def __str__(self) -> str:
        duration = f"{self.seconds} s" if self.seconds < 3600 else f"{self.seconds / 3600:g} h"
        details = "" if self.rate == SAMPLE_RATE else f", {self.rate / 1000:g} kHz stereo"
        details += "" if self.suffix == "flac" else f", .{self.suffix}"
        return f"{self.file_count:,} x {duration}{details}"

    def write(self, directory: Path) -> None:
        """Write one file into a speaker subdirectory of `directory`, and hard-link the others."""
        utterances = sorted((SYNTHETIC / "audio" / "101").rglob("*.opus"))
        speech = np.concatenate([soundfile.read(path)[0] for path in utterances])
        if self.rate != SAMPLE_RATE:
            positions = np.arange(0, len(speech), SAMPLE_RATE / self.rate)
            channel = np.interp(positions, np.arange(len(speech)), speech)
            speech = np.stack([channel, channel[::-1]], 1)
        paths = [
            directory / str(index % _SPEAKER_COUNT) / f"{index}.{self.suffix}"
            for index in range(self.file_count)
        ]
        for path in paths[:_SPEAKER_COUNT]:
            path.parent.mkdir(parents=True)
        remaining_counts = range(self.seconds * self.rate, 0, -len(speech))
        chunks = (speech[:sample_count] for sample_count in remaining_counts)
        if self.suffix in _FFMPEG_CODECS:
            _encode(paths[0], chunks, self.rate, "mono" if speech.ndim == 1 else "stereo")
        else:
            with soundfile.SoundFile(paths[0], "w", self.rate, speech.ndim) as file:
                for chunk in chunks:
                    file.write(chunk)
        for path in paths[1:]:
            os.link(paths[0], path)


def _encode(path: Path, chunks: Iterator[np.ndarray], rate: int, layout: str) -> None:
    import av

    with av.open(path, "w") as container:
        codec = _FFMPEG_CODECS[path.suffix[1:]]
        stream: Any = container.add_stream(codec, rate=rate, layout=layout)
        for chunk in chunks:
            frame = av.AudioFrame.from_ndarray(chunk.reshape(1, -1), "dbl", layout)
            frame.sample_rate = rate
            container.mux(stream.encode(frame))
        container.mux(stream.encode(None))


def write_path_list(audio_directory: Path, path: Path) -> None:
    """Write the paths of the files in `audio_directory` to `path`, one on each line."""
    path.write_text("".join(f"{file}\n" for file in sorted(audio_directory.rglob("*.*"))))


def _iterate_segments(seconds: int) -> Iterator[tuple[str, int, int]]:
    for start in range(0, seconds - SEGMENT_SECONDS + 1, SEGMENT_SECONDS):
        yield f"at{start}", start, start + SEGMENT_SECONDS


def write_segment_table(recording: Path, seconds: int, path: Path) -> None:
    """Write a CSV manifest that cuts the first `seconds` of `recording` into segments."""
    with path.open("w", newline="") as file:
        rows = [(recording, *segment) for segment in _iterate_segments(seconds)]
        csv.writer(file).writerows([("path", "id", "start", "end"), *rows])


def write_kaldi_directory(recording: Path, seconds: int, directory: Path) -> None:
    """Write the segments of `write_segment_table` as a Kaldi data directory."""
    directory.mkdir()
    (directory / "wav.scp").write_text(f"long {recording}\n")
    lines = (f"{name} long {start} {end}\n" for name, start, end in _iterate_segments(seconds))
    (directory / "segments").write_text("".join(lines))


def write_random_features(directory: Path, file_count: int) -> None:
    """Write (100, 256) arrays of noise, 20 to each speaker subdirectory."""
    rng = np.random.default_rng(0)
    for index in range(file_count):
        path = directory / f"speaker{index // 20}" / f"take{index}.npy"
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, rng.standard_normal((100, 256), np.float32))


def _list_by_speaker(directory: Path, suffix: str) -> list[list[Path]]:
    speakers = sorted(path for path in directory.iterdir() if path.is_dir())
    return [sorted(speaker.rglob(f"*{suffix}")) for speaker in speakers]


def copy_speech(directory: Path, utterance_count: int, speakers: slice = slice(None)) -> None:
    """Copy the first `utterance_count` synthetic utterances of `speakers`, with transcripts."""
    source = SYNTHETIC / "audio"
    for paths in _list_by_speaker(source, ".opus")[speakers]:
        chapter = directory / paths[0].parent.relative_to(source)
        chapter.mkdir(parents=True)
        for path in [*paths[:utterance_count], *paths[0].parent.glob("*.txt")]:
            shutil.copy(path, chapter)


def write_copies(source: Path, suffix: str, directory: Path, copy_count: int) -> None:
    """Copy the `suffix` files of `source` several times, with new speaker ids for each copy."""
    for paths in _list_by_speaker(source, suffix):
        for path in paths:
            for copy in range(1, copy_count + 1):
                speaker, chapter, name = path.parts[-3:]
                target = directory / f"{copy}{speaker}" / chapter / f"{copy}{name}"
                target.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy(path, target)


def write_chirp_classes(directory: Path, clip_count: int) -> None:
    """Write `clip_count` synthetic clips of 0.6 s into each of two class subdirectories."""
    rng, times = np.random.default_rng(0), np.arange(round(0.6 * SAMPLE_RATE)) / SAMPLE_RATE
    for name, hertz_per_second in ("rising", 1000), ("falling", -1000):
        (directory / name).mkdir(parents=True)
        for index in range(clip_count):
            phase = 2 * np.pi * times * (rng.uniform(900, 1500) + hertz_per_second * times / 2)
            samples = 0.3 * np.sin(phase) * np.hanning(len(times)) + rng.normal(0, 0.01, len(times))
            soundfile.write(directory / name / f"{name}{index}.wav", samples, SAMPLE_RATE)


def write_wav2vec2(directory: str) -> None:
    """Write a checkpoint with the architecture of wav2vec 2.0 base and random weights."""
    import transformers

    transformers.Wav2Vec2Model(transformers.Wav2Vec2Config()).save_pretrained(directory)
    transformers.Wav2Vec2FeatureExtractor().save_pretrained(directory)


def write_digits(directory: Path, train_count: int, test_count: int, side: int = 28) -> None:
    """Write scikit-learn's digits, resized to `side` pixels and repeated, as MNIST's IDX files."""
    from sklearn.datasets import load_digits

    indices = np.arange(side) * 8 // side
    images = (15 * load_digits().images[:, indices][:, :, indices]).astype(np.uint8)
    directory.mkdir()
    for split, image_count in ("train", train_count), ("t10k", test_count):
        header = struct.pack(">4I", 0x803, image_count, side, side)
        pixels = np.resize(images, (image_count, side, side)).tobytes()
        (directory / f"{split}-images-idx3-ubyte").write_bytes(header + pixels)
