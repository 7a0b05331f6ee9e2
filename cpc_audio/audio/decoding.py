"""Reading of audio files as mono float32. The content determines the format, not the suffix."""

import io
import os
import stat
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from importlib.metadata import distributions
from pathlib import Path
from typing import Any, BinaryIO, NamedTuple, Protocol, cast

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from cpc_audio.audio import containers, resampling, sndfile
from cpc_audio.audio.containers import CorruptAudioError, TruncatedAudioError
from cpc_audio.audio.resampling import Samples
from cpc_audio.audio.samples import PhaseCancellationError, decode_channels, downmix_channels
from cpc_audio.errors import AudioError, UserError
from cpc_audio.frames import SAMPLE_RATE

AUDIO_SUFFIXES = frozenset({
    ".wav", ".wave", ".bwf", ".rf64", ".w64", ".aif", ".aiff", ".aifc", ".caf", ".au", ".snd",
    ".sph", ".nist", ".flac", ".wv", ".ape", ".ogg", ".oga", ".opus", ".spx", ".mp3", ".mp2",
    ".m4a", ".m4b", ".aac", ".ac3", ".amr", ".awb", ".wma", ".mka", ".weba",
    ".webm", ".mp4", ".m4v", ".mov", ".mkv", ".3gp", ".3gpp", ".3ga", ".avi", ".wmv",
    ".mpga", ".m4r",
})  # fmt: skip
"""The suffixes of the files in a directory that are treated as recordings."""

MAX_AMPLITUDE = 1e10  # admits floats on the scale of 32-bit integers; squares fit in float32
_MAX_READ_SIZE = 1 << 22  # values; bounds memory whatever rate and channels a header declares
_MAX_ANALYSED_SAMPLES, _FFT_SIZE = 1 << 21, 1024

Span = tuple[int, int]
"""The start and stop index of a segment, in samples at the file's rate."""


class AudioHeader(NamedTuple):
    """A file's number of samples per channel, its sample rate and its number of channels."""

    samples: int
    rate: int
    channels: int


class AudioReader(Protocol):
    """An open audio stream.

    Attributes:
        has_fast_seek: The cost of a seek is about independent of its target.
        has_exact_seek: The samples after a seek equal those from decoding in order.
    """

    rate: int
    channels: int
    has_fast_seek: bool
    has_exact_seek: bool

    def count_samples(self) -> int:
        """Return the number of samples per channel. This may consume the stream."""

    def seek(self, index: int) -> None:
        """Move to sample `index`. Requires `has_fast_seek`, and must precede any `read`."""

    def read(self, count: int) -> Samples:
        """Return the next samples, (count, channels), or fewer at the end. Full scale is 1."""

    def close(self) -> None:
        """Release the decoder."""


AudioSource = Path | AudioReader
"""A file, or a reader from `cpc_audio.cache.audio.get_seekable_copy`."""


def get_decoder_version() -> bytes:
    """Return a cache key that changes with any code or library that determines a length."""
    code = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]
    av_versions = [package.version for package in distributions(name="av")]  # none on a GPU image
    return b"".join([f"{sndfile.VERSION} PyAV {av_versions}".encode(), *code])


def read_header(path: Path, *, byte_offset: int = 0) -> AudioHeader:
    """Return the length and format of a file, or of the Kaldi archive entry at `byte_offset`.

    A format that declares no exact length is scanned to its end.

    Raises:
        AudioError: The file cannot be decoded.
    """
    with _open_reader(path, byte_offset) as reader:
        return AudioHeader(reader.count_samples(), reader.rate, reader.channels)


def read_blocks(
    path: AudioSource,
    seconds: float = 5.0,
    *,
    span: Span | None = None,
    channel: int | None = None,
    byte_offset: int = 0,
    target_rate: int = SAMPLE_RATE,
) -> Iterator[Samples]:
    """Decode and resample a recording incrementally.

    Args:
        path: The audio file.
        seconds: The approximate duration of a block.
        span: The segment to read, which is resampled as if it were a separate file.
        channel: The 0-based channel to read, or a result of `encode_channels`. The default is the
            mean of all channels.
        byte_offset: The position of the recording in a Kaldi archive, or 0 for an ordinary file.
        target_rate: The sample rate of the result in Hz.

    Yields:
        Consecutive blocks of shape (n,).

    Raises:
        AudioError: The file cannot be decoded, or does not contain `span` or `channel`.
    """
    with _open_reader(path, byte_offset, channel, is_sequential=True, to_end=not span) as reader:
        blocks = _read_mono_blocks(reader, seconds, span, channel)
        yield from resampling.resample_blocks(blocks, reader.rate, target_rate)


def read_source_blocks(
    path: AudioSource, seconds: float = 5.0, *, channel: int | None = None, byte_offset: int = 0
) -> Iterator[Samples]:
    """Like `read_blocks`, but yield an entire recording at the file's sample rate."""
    with _open_reader(path, byte_offset, channel, is_sequential=True, to_end=True) as reader:
        yield from _read_mono_blocks(reader, seconds, None, channel)


def read_span(
    path: AudioSource,
    start: int,
    stop: int,
    *,
    span: Span | None = None,
    channel: int | None = None,
    byte_offset: int = 0,
    target_rate: int = SAMPLE_RATE,
    is_last: bool = False,
) -> Samples:
    """Return samples `start` to `stop` of what `read_blocks` yields for the same arguments.

    This seeks where possible, so the values from a lossy codec can differ slightly. Pass `is_last`
    if `stop` is the end of the file, to check that no concatenated stream follows.

    Raises:
        AudioError: The file cannot be decoded, or ends before `stop`.
    """
    with _open_reader(path, byte_offset, channel, is_sequential=is_last, to_end=is_last) as reader:
        rates = reader.rate, target_rate
        source_start, source_stop = resampling.compute_source_span(start, stop, *rates)
        if span:
            source_stop = min(source_stop, span[1] - span[0])
        _skip_samples(reader, source_start + (span[0] if span else 0), reader.has_fast_seek)
        samples = _read_mono(reader, source_stop - source_start, channel)
        offset = resampling.compute_resampled_length(source_start, *rates)
        samples = resampling.resample(samples, *rates)[start - offset : stop - offset]
        if len(samples) < stop - start:
            raise TruncatedAudioError
        return samples


def measure_energy_above(
    path: AudioSource,
    frequency: float,
    *,
    span: Span | None = None,
    channel: int | None = None,
    byte_offset: int = 0,
) -> float:
    """Return the fraction (0 to 1) of a recording's energy that lies above `frequency` Hz.

    Only the first 2**21 samples are analysed: 44 s at 48 kHz, 8 s at 250 kHz. A DC offset does not
    count as energy, and silence gives 0. The other arguments are those of `read_blocks`.

    Raises:
        AudioError: The file cannot be decoded.
    """
    with _open_reader(path, byte_offset, channel) as reader:
        if frequency >= reader.rate / 2:
            return 0.0
        start, stop = span or (0, _MAX_ANALYSED_SAMPLES)
        _skip_samples(reader, start, reader.has_fast_seek)
        samples = _read_mono(reader, min(stop - start, _MAX_ANALYSED_SAMPLES), channel)
    padded = np.pad(samples - samples.sum() / max(1, len(samples)), _FFT_SIZE)
    frames = sliding_window_view(padded, _FFT_SIZE)[:: _FFT_SIZE // 2]
    # The squares of half-overlapping sine windows sum to 1, so all samples have equal weight.
    window = np.sin(np.linspace(0, np.pi, _FFT_SIZE, endpoint=False, dtype=np.float32))
    power = np.square(np.abs(np.fft.rfft(frames * window)), dtype=np.float64).sum(0)
    is_above = np.fft.rfftfreq(_FFT_SIZE, 1 / reader.rate) > frequency
    return float(power[is_above].sum() / (power.sum() or 1))


def supports_fast_seek(path: Path, *, exactly: bool = False, byte_offset: int = 0) -> bool:
    """Return whether seeking in a file is fast whatever the target position.

    Args:
        path: The audio file.
        exactly: Also require that a seek gives the samples of decoding from the start.
        byte_offset: The position of the recording in a Kaldi archive, or 0 for an ordinary file.

    Raises:
        AudioError: The file cannot be opened.
    """
    with _open_reader(path, byte_offset) as reader:
        return reader.has_exact_seek if exactly else reader.has_fast_seek


class _ArchiveEntry(io.RawIOBase):
    """A file-like view of one recording in a Kaldi archive."""

    def __init__(self, file: BinaryIO, offset: int) -> None:
        file.seek(offset)
        header = file.read(14)
        if header.startswith(b"RIFF"):
            size = 8 + int.from_bytes(header[4:8], "little")
        elif header.startswith(b"AUDIO") and len(header) == 14:
            # kaldiio's layout: the width of the size field, the size, and a file of any format.
            size = int.from_bytes(header[6 : 6 + header[5]], "little")
            offset += 6 + header[5]
        else:
            raise UserError("no audio starts at that byte offset. Check the entry in wav.scp")
        if offset + size > file.seek(0, os.SEEK_END):
            raise TruncatedAudioError
        self._file, self._start, self._size, self._position = file, offset, size, 0

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(0, offset + (0, self._position, self._size)[whence])
        return self._position

    def readinto(self, buffer: Any) -> int:
        self._file.seek(self._start + self._position)
        data = self._file.read(max(0, min(len(buffer), self._size - self._position)))
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


@contextmanager
def _open_reader(
    source: AudioSource,
    byte_offset: int,
    channel: int | None = None,
    *,
    is_sequential: bool = False,
    to_end: bool = False,
) -> Iterator[AudioReader]:
    """Open a reader, and convert any failure while it is open to an `AudioError`.

    Two checks read the entire file, and so are optional: `is_sequential` checks Ogg timestamps,
    and `to_end` checks that no second FLAC stream follows.
    """
    name = f"{source}:{byte_offset}" if byte_offset else source
    try:
        if not isinstance(source, Path):
            yield source
            return
        if not stat.S_ISREG((status := source.stat()).st_mode):  # opening a pipe can block
            raise UserError("it is a pipe or a device, not a file. Save its output to a file")
        if status.st_size == 0:
            raise UserError("it is empty. Copy or download it again")
        # Python opens the file because libsndfile reports every failure as "System error".
        with source.open("rb", buffering=0) as raw_file:
            if byte_offset:
                file = cast(BinaryIO, _ArchiveEntry(raw_file, byte_offset))
                info = containers.ContainerInfo(str(name))
            else:
                file, info = raw_file, containers.inspect_container(raw_file)
            if info.format == "flac" and to_end:
                containers.check_single_flac_stream(file)
            with closing(_create_reader(file, info, channel, is_sequential)) as reader:
                try:
                    resampling.validate_rate(reader.rate)
                except UserError as error:
                    raise UserError(f"{error}. Convert it to another rate") from None
                yield reader
    except (MemoryError, ImportError):
        raise
    except Exception as error:  # on malformed input, decoders raise many types besides their own
        raise AudioError(f"Cannot read {name}: {_describe_error(error, source)}.") from error


def _describe_error(error: Exception, source: AudioSource) -> str:
    """Return the cause of a failure to read `source`, and its fix."""
    if isinstance(error, UserError):
        return str(error)
    cause = getattr(error, "error_string", None) or getattr(error, "strerror", None) or repr(error)
    cause = cause.removeprefix("Error : ").rstrip(".").lower()
    if type(error).__module__ != "builtins" or not isinstance(error, OSError):
        return str(CorruptAudioError(cause))
    if isinstance(source, Path) and os.path.islink(source) and not os.path.exists(source):  # noqa: PTH110, PTH114
        cause = f"it is a broken link ({cause})"
    return f"{cause}. Check its path and permissions"


def _create_reader(
    file: BinaryIO, info: containers.ContainerInfo, channel: int | None, is_sequential: bool
) -> AudioReader:
    rate, sample_count = 0, None
    if not info.needs_ffmpeg:
        needs_timestamps = (
            is_sequential and info.format == "ogg" and containers.has_irregular_ogg_timestamps(file)
        )
        with suppress(containers.UnsupportedFormatError):
            reader = sndfile.SndfileReader(file, info)
            if not needs_timestamps:
                return reader
            # libsndfile ignores timestamps when it decodes, but `read_header` used its values.
            rate, sample_count = reader.rate, reader.count_samples()
            reader.close()
    from cpc_audio.audio.ffmpeg import FfmpegReader

    return FfmpegReader(file, info, channel, rate, sample_count)


def _read_mono_blocks(
    reader: AudioReader, seconds: float, span: Span | None, channel: int | None
) -> Iterator[Samples]:
    block_size = max(1, int(seconds * reader.rate))
    if not span:
        while len(block := _read_mono(reader, block_size, channel)):
            yield block
        return
    _skip_samples(reader, span[0], reader.has_exact_seek)
    for remaining in range(span[1] - span[0], 0, -block_size):
        count = min(block_size, remaining)
        if len(block := _read_mono(reader, count, channel)) < count:
            raise TruncatedAudioError
        yield block


def _skip_samples(reader: AudioReader, count: int, use_seek: bool) -> None:
    if count and use_seek:
        reader.seek(count)
        return
    step = _MAX_READ_SIZE // reader.channels
    for remaining in range(count, 0, -step):
        if len(reader.read(min(step, remaining))) < min(step, remaining):
            raise TruncatedAudioError


def _read_mono(reader: AudioReader, count: int, channel: int | None) -> Samples:
    """Return the next `count` mono samples, or fewer at the end of the stream."""
    step = _MAX_READ_SIZE // reader.channels
    chunks = [
        _convert_to_mono(reader.read(min(step, remaining)), channel)
        for remaining in range(count, 0, -step)
    ]
    return chunks[0] if len(chunks) == 1 else np.concatenate([np.empty(0, np.float32), *chunks])


def _convert_to_mono(samples: Samples, channel: int | None) -> Samples:
    """Validate `samples`, (n, channels), and return the mean of the selected channels, (n,)."""
    if channel is not None:
        indices, channel_count = decode_channels(channel), samples.shape[1]
        if missing := [index for index in indices if not 0 <= index < channel_count]:
            choices = f"0 to {channel_count - 1}" if channel_count > 1 else "0"
            raise UserError(f"it has no channel {missing[0]}. Channels count from 0: use {choices}")
        samples = samples.take(indices, axis=1)
    if not len(samples):
        return samples[:, 0]
    if not np.isfinite(peak := max(samples.max(), -samples.min())):
        raise UserError("it contains NaN or infinite samples. Check the program that wrote it")
    if peak > MAX_AMPLITUDE:
        raise UserError(
            f"it contains samples as large as {peak:.0e}. Scale them to the range -1 to 1"
        )
    try:
        return downmix_channels(samples.T)
    except PhaseCancellationError:
        raise UserError(
            "its channels cancel each other, as when one has inverted polarity. Select one with "
            "--channel 0"
        ) from None
