"""Building a `Corpus` from paths or from a map-style dataset."""

import itertools
import logging
import os
from collections import Counter
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from numbers import Integral
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from cpc_audio.audio import resampling
from cpc_audio.audio.decoding import measure_energy_above
from cpc_audio.audio.resampling import Samples
from cpc_audio.cache.headers import UNKNOWN_LENGTH, read_headers
from cpc_audio.corpus.manifests import ALL_CHANNELS, Columns, SourceManifest
from cpc_audio.corpus.recordings import UNSET, Corpus, PackedStrings, Recordings, SourceRange
from cpc_audio.corpus.sources import (
    ColumnMapping,
    Sources,
    assign_recording_names,
    get_source_paths,
    is_path_source,
    read_sources,
)
from cpc_audio.corpus.speakers import AmbiguousSpeakersError, SpeakerLevel, infer_speakers
from cpc_audio.errors import AudioError, ConfigError, DataError, UserError
from cpc_audio.frames import SAMPLE_RATE
from cpc_audio.runtime.progress import create_progress_bar

logger = logging.getLogger(__name__)

_MAX_OVERSHOOT_SECONDS = 0.5  # how far a segment may extend past the end of its file, as in Kaldi
_MAX_ENERGY_LOSS = 0.5
_MIN_ENERGY_SAMPLE_SIZE, _MAX_ENERGY_SAMPLE_SIZE = 4, 16  # recordings
_STANDARD_RATES = {
    8000, 11025, 12000, 16000, 22050, 24000, 32000, 44100, 48000, 88200, 96000, 192000,
}  # fmt: skip


def index_corpus(
    audio: Sources | Corpus,
    *,
    channel: int | None = None,
    speaker_level: SpeakerLevel = None,
    sample_rate: int = SAMPLE_RATE,
    column: ColumnMapping = None,
    tier: str | None = None,
    infer_tier: bool = False,
) -> Corpus:
    """List the recordings of `audio`, and read their lengths from the file headers.

    Args:
        audio: one or several sources, a map-style dataset of waveforms, or a `Corpus`, which is
            returned unchanged.
        channel: the 0-based channel of recordings whose source selects none. The default is the
            mean of all channels.
        speaker_level: the depth of the speaker directories, where the source has no speakers.
        sample_rate: the rate in Hz that lengths are counted at and audio is resampled to.
        column: table column mappings, such as `["start=tmin", "end=to:ms"]`.
        tier: the tier of the TextGrid or ELAN file beside each recording that gives its segments.
        infer_tier: without `tier`, use the only tier of annotated audio that has no transcripts.

    Returns:
        The corpus. An unreadable file raises nothing, and is reported in `Corpus.unreadable`.

    Raises:
        ConfigError: An argument is invalid.
        DataError: A source is missing, malformed or ambiguous.
    """
    if isinstance(audio, Corpus):
        return audio
    sample_rate = resampling.validate_rate(sample_rate)
    if not is_path_source(audio):
        return _index_dataset(audio, sample_rate)
    if channel is not None and channel < 0:
        raise ConfigError(f"--channel is {channel}. Count channels from 0.")
    sources = get_source_paths(audio)
    manifests = read_sources(sources, column, tier, infer_tier)
    names = assign_recording_names(manifests)
    unreadable = {path: error for manifest in manifests for path, error in manifest.errors.items()}
    source_arrays = [_resolve_rows(manifest, channel, unreadable) for manifest in manifests]
    sample_counts, rates, file_keys, cuts, byte_offsets = (
        arrays[0] if len(arrays) == 1 else np.concatenate(arrays)
        for arrays in zip(*source_arrays, strict=True)
    )
    keep_mask, columns = sample_counts != UNKNOWN_LENGTH, _merge_columns(manifests)
    ids = columns.pop("id", [])
    first_files = manifests[0].files
    if len(manifests) > 1 or not (manifests[0].is_tree or len(set(first_files)) == len(names)):
        _merge_repeated_rows(manifests, names, cuts, columns, keep_mask)
    try:
        speakers, ambiguity = infer_speakers(names, columns.get("speaker"), speaker_level), None
    except AmbiguousSpeakersError as error:
        speakers, ambiguity = [None] * len(names), str(error)

    keep_flags = keep_mask.tobytes()  # faster to iterate than the array
    keep_index = slice(None) if keep_mask.all() else keep_mask  # a slice copies nothing

    def pack(strings: Iterable[str]) -> PackedStrings:
        return PackedStrings(itertools.compress(strings, keep_flags))

    files = (file for manifest in manifests for file in manifest.files)
    last_rows = np.cumsum([len(manifest.files) for manifest in manifests]) - 1
    bounds = itertools.pairwise([0, *keep_mask.cumsum()[last_rows].tolist()])
    has_ids = np.fromiter(map(bool, ids), bool) if ids else np.zeros(len(names), bool)
    recordings = Recordings(
        names=(packed_names := pack(names)),
        files=packed_names if names == first_files else pack(files),
        source_ranges=[
            SourceRange(range(*rows), source, manifest.directory)
            for rows, source, manifest in zip(bounds, sources, manifests, strict=True)
        ],
        lengths=sample_counts[keep_index] * sample_rate // rates[keep_index],
        speakers=list(itertools.compress(speakers, keep_flags)),
        cuts=cuts[keep_index],
        columns={name: pack(cells) for name, cells in columns.items()},
        byte_offsets=byte_offsets[keep_index],
        has_explicit_ids=has_ids[keep_index],
        file_keys=file_keys[keep_index],
        sample_rate=sample_rate,
    )
    distinct_rates, counts = np.unique(rates[keep_index], return_counts=True)
    rate_counts = dict(zip(distinct_rates.tolist(), counts.tolist(), strict=True))
    return Corpus(sources, recordings, unreadable, rate_counts, ambiguity)


def _resolve_rows(
    manifest: SourceManifest, channel: int | None, unreadable: dict[Path, str]
) -> tuple[NDArray[np.int64], ...]:
    """Return each row's sample count (or `UNKNOWN_LENGTH`), rate, file key, cut and offset."""
    selections = manifest.selections or []
    offsets = [selection.byte_offset for selection in selections]
    sample_counts, rates, keys = read_headers(
        manifest.source, manifest.directory, manifest.files, unreadable, offsets
    )
    default_cut = [UNSET, UNSET, UNSET if channel is None else channel]
    cuts = np.broadcast_to(np.array(default_cut), (len(rates), 3))  # allocates nothing per row
    if not selections:
        return sample_counts, rates, keys, cuts, np.broadcast_to(0, len(rates))
    cuts = cuts.copy()
    rows = zip(selections, sample_counts.tolist(), rates.tolist(), strict=True)
    for index, (selection, file_length, rate) in enumerate(rows):
        if selection.channel is not None:
            cuts[index, 2] = UNSET if selection.channel == ALL_CHANNELS else selection.channel
        if file_length == UNKNOWN_LENGTH:
            continue
        start_time, end_time = selection.start or 0, selection.end
        scale, tolerance = 1 if manifest.times_in_samples else rate, _MAX_OVERSHOOT_SECONDS * rate
        if end_time is None and 0 < (selection.max_duration or 0) * scale < file_length - tolerance:
            end_time = selection.max_duration
        if selection.start is None and end_time is None:
            continue
        start = round(start_time * scale)
        stop = file_length if end_time is None else round(end_time * scale)
        if start >= min(stop, file_length) or stop > file_length + tolerance:
            path = manifest.directory / manifest.files[index]
            times = f"{start / rate:.10g} s to {stop / rate:.10g} s"
            sample_counts[index] = UNKNOWN_LENGTH
            unreadable[Path(f"{path} ({times})")] = (
                f"{manifest.source} gives a segment from {times}, which is empty or outside {path} "
                f"({file_length / rate:.2f} s long). Correct the times or, in a table, declare "
                "their unit, as in --column start=NAME:ms --column end=NAME:ms."
            )
        elif (start, stop := min(stop, file_length)) != (0, file_length):
            cuts[index, 0], cuts[index, 1], sample_counts[index] = start, stop, stop - start
    return sample_counts, rates, keys, cuts, np.array(offsets)


def _merge_columns(manifests: list[SourceManifest]) -> Columns:
    return {
        name: [
            cell.replace("\0", "")  # the separator of `PackedStrings`
            for manifest in manifests
            for cell in manifest.get_column(name)
        ]
        for name in dict.fromkeys(name for manifest in manifests for name in manifest.columns)
    }


def _merge_repeated_rows(
    manifests: list[SourceManifest],
    names: list[str],
    cuts: NDArray[np.int64],
    columns: Columns,
    keep_mask: NDArray[np.bool_],
) -> None:
    """Merge rows that list the same recording into the first of them, and clear their mask."""
    first_indices: dict[int, int] = {}
    indices, repeat_count = itertools.count(), 0
    for manifest in manifests:
        prefix = os.path.join(os.path.realpath(manifest.directory), "")  # noqa: PTH118
        rows = manifest.files, manifest.get_column("id"), manifest.get_selections(), indices
        for file, row_id, part, index in zip(*rows, strict=False):
            key = prefix + file, row_id, cuts[index].tobytes(), part.byte_offset, part.variant
            if (
                not keep_mask[index]
                or (first := first_indices.setdefault(hash(key), index)) == index
            ):
                continue
            keep_mask[index], repeat_count = False, repeat_count + 1
            for name, cells in columns.items():
                if cells[first] and cells[index] and cells[first] != cells[index]:
                    raise DataError(
                        f"{manifest.source} lists {names[index]} again, with the {name} "
                        f"'{cells[index]}' instead of '{cells[first]}'. Keep one row for it or, if "
                        "the rows are segments, map their times with --column."
                    )
                cells[first] = cells[first] or cells[index]
    if repeat_count:
        logger.info("Skipped %d entries that repeat an earlier recording.", repeat_count)


def warn_about_resampling(corpus: Corpus) -> None:
    """Warn if resampling to `corpus.sample_rate` removes over half of a recording's energy.

    Each analysed recording is decoded an extra time, so the sample is an eighth of the corpus:
    4 to 16 evenly spaced recordings, and none if no file is downsampled.
    """
    highest_rate, recordings = max(corpus.rates, default=0), corpus.recordings
    if highest_rate <= corpus.sample_rate or not corpus.sources:
        return
    nyquist, losses = corpus.sample_rate / 2, {}
    size = min(max(len(recordings) // 8, _MIN_ENERGY_SAMPLE_SIZE), _MAX_ENERGY_SAMPLE_SIZE)
    for index in np.unique(np.linspace(0, len(recordings) - 1, size, dtype=int)):
        recording = recordings[index]
        try:
            losses[str(recording)] = measure_energy_above(
                recording.path,
                nyquist,
                span=recording.span,
                channel=recording.channel,
                byte_offset=recording.byte_offset,
            )
        except AudioError:
            continue  # reported when the recording is read
    if affected := [name for name, loss in losses.items() if loss > _MAX_ENERGY_LOSS]:
        logger.warning(
            "Resampling to %g kHz removes everything above %g kHz, which is most of the energy in "
            "%d of %d recordings checked (%.0f%% in %s). To keep it, pass --sample-rate %d.",
            *(corpus.sample_rate / 1000, nyquist / 1000, len(affected), len(losses)),
            *(100 * losses[affected[0]], affected[0], highest_rate),
        )


@dataclass(frozen=True, eq=False)
class DatasetRecordings(Recordings):
    """The items of a map-style dataset. They have no files, so only `read` is supported."""

    dataset: Any

    def read(self, index: int, start: int, stop: int) -> Samples:
        """Return samples [start, stop) of item `index`, or raise `DataError` if it has changed."""
        samples, rate, _ = _load_item(self.dataset, index, self.sample_rate)
        rates = rate, self.sample_rate
        if resampling.compute_resampled_length(len(samples), *rates) != self.lengths[index]:
            raise DataError(
                f"Item {index} of the dataset has changed its length. Return entire recordings: "
                "training samples its own windows."
            )
        source_start, source_stop = resampling.compute_source_span(start, stop, *rates)
        offset = resampling.compute_resampled_length(source_start, *rates)
        resampled = resampling.resample(samples[source_start:source_stop], *rates)
        return resampled[start - offset : stop - offset]


def _index_dataset(dataset: Any, sample_rate: int) -> Corpus:
    if not (hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")) or not len(dataset):
        raise DataError(
            f"audio is a {type(dataset).__name__} with no items to index. Give paths, or a dataset "
            "with __len__ and __getitem__."
        )
    item_count, lengths, speakers, rate_counts = len(dataset), [], [], Counter[int]()
    for index in create_progress_bar("index", range(item_count), unit="item"):
        samples, rate, speaker = _load_item(dataset, index, sample_rate)
        lengths.append(resampling.compute_resampled_length(len(samples), rate, sample_rate))
        speakers.append(speaker)
        rate_counts[rate] += 1
    names = PackedStrings(map(str, range(item_count)))
    cuts, zeros = np.broadcast_to(UNSET, (item_count, 3)), np.zeros(item_count, np.int64)
    fields = np.array(lengths), speakers, cuts, dict[str, PackedStrings](), zeros, zeros > 0, zeros
    recordings = DatasetRecordings(names, names, [], *fields, sample_rate, dataset)
    return Corpus([], recordings, {}, rate_counts)


def _load_item(dataset: Any, index: int, sample_rate: int) -> tuple[Samples, int, str | None]:
    """Return an item's mono samples, their rate and its speaker."""
    from cpc_audio.inference.waveforms import convert_to_mono

    item, rate, speaker = dataset[index], sample_rate, None
    try:
        if isinstance(item, Mapping):
            speaker = item.get("speaker", item.get("speaker_id"))
            audio = item.get("audio", item)
            item, rate = audio["array"], audio["sampling_rate"]
        elif isinstance(item, tuple):
            item, second, *_ = [*item, None]
            # A small integer is a class label. A large one could be a rate or a speaker id.
            if isinstance(second, Integral) and int(second) >= resampling.MIN_SAMPLE_RATE:
                rate = int(second)
            if rate not in {*_STANDARD_RATES, sample_rate}:
                raise DataError(f"{rate} may be its sample rate or a label.")
        speaker = None if speaker is None else str(speaker)
        return convert_to_mono(item), resampling.validate_rate(rate), speaker
    except (UserError, LookupError, TypeError, ValueError) as error:
        raise DataError(
            f"Cannot use item {index} of the dataset: {error} An item is a waveform at "
            f"{sample_rate / 1000:g} kHz, a tuple (waveform, rate, ...), or a dict with 'array' "
            "and 'sampling_rate'."
        ) from None
