"""Detecting the type of each `AUDIO` argument, reading it, and naming its recordings."""

import logging
import os
import re
from collections import Counter, defaultdict
from collections.abc import Sequence
from pathlib import Path, PurePath

from cpc_audio.audio.decoding import AUDIO_SUFFIXES, read_header
from cpc_audio.corpus.columns import ColumnMapping as ColumnMapping
from cpc_audio.corpus.columns import ColumnRules, has_audio_suffix, parse_column_mapping
from cpc_audio.corpus.discovery import find_relative_paths
from cpc_audio.corpus.formats import read_kaldi_directory, read_manifest
from cpc_audio.corpus.manifests import SourceManifest, split_common_directory
from cpc_audio.errors import AudioError, ConfigError, DataError, UserError
from cpc_audio.labels.annotations import ANNOTATION_SUFFIXES, Annotations, read_annotations
from cpc_audio.labels.names import parse_split_name
from cpc_audio.labels.text import normalise_unicode, read_text
from cpc_audio.labels.transcripts import Transcripts

logger = logging.getLogger(__name__)

Sources = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
"""One or several paths: audio files, directories, path lists, tables or Kaldi data directories."""

_TEXT_SUFFIXES = {".txt", ".list", ".lst", ".csv", ".tsv", ".json", ".jsonl"}
_VIDEO_SUFFIXES = (".mp4", ".m4v", ".mov", ".mkv", ".webm", ".avi", ".wmv", ".3gp")
_PREFERRED_SUFFIXES = (
    ".wav", ".flac", ".mp3", ".ogg", ".oga", ".opus", ".aif", ".aiff", ".sph", ".nist",
)  # fmt: skip
_HIDDEN_DIRECTORY_DOT = re.compile(r"(?<![^/])\.(?=[^/]*/)")
_INVALID_ID = re.compile(r"(^|[/\\])([./\\]|$)")
_MAX_SNIFFED_BYTES = 1 << 27


def is_path_source(audio: object) -> bool:
    """Return whether `audio` is a path or a list of paths, as opposed to a dataset."""
    items = audio if isinstance(audio, list | tuple) else [audio]
    return all(isinstance(item, str | os.PathLike) for item in items)


def get_source_paths(audio: Sources) -> list[Path]:
    """Return the distinct paths in `audio`, or raise `ConfigError` if there are none."""
    paths = [Path(audio)] if isinstance(audio, str | os.PathLike) else list(map(Path, audio))
    if not paths:
        raise ConfigError("audio is an empty list. Give a file, directory, list or table.")
    return list({os.path.abspath(path): path for path in paths}.values())  # noqa: PTH100


def read_sources(
    paths: list[Path], column: ColumnMapping, tier: str | None, infer_tier: bool
) -> list[SourceManifest]:
    """Return a manifest for each of `paths`.

    The other arguments and the errors are those of `index_corpus`.
    """
    rules, skipped = parse_column_mapping(column), list[str]()
    manifests = [_read_source(path, rules, skipped) for path in paths]
    if skipped:
        suffixes = Counter(PurePath(name).suffix.lower() or "no suffix" for name in skipped)
        counts = ", ".join(f"{count} {suffix}" for suffix, count in suffixes.most_common(4))
        logger.info("Skipped %d files because of their extension (%s).", len(skipped), counts)
    # Common Voice and Kaldi store each split in a source of that name.
    if len(paths) > 1 and all(parse_split_name(path.stem) for path in paths):
        for path, manifest in zip(paths, manifests, strict=True):
            if not manifest.is_tree and path.suffix.lower() not in AUDIO_SUFFIXES:
                manifest.columns.setdefault("split", [path.stem.lower()] * len(manifest.files))
    if tier or infer_tier:
        return [_apply_annotations(manifest, tier) for manifest in manifests]
    return manifests


def _read_source(path: Path, rules: ColumnRules, skipped: list[str]) -> SourceManifest:
    if (path / "wav.scp").is_file():
        return read_kaldi_directory(path / "wav.scp")
    if path.is_file() and path.suffix.lower() == ".scp":
        return read_kaldi_directory(path)
    if path.suffix.lower() in ANNOTATION_SUFFIXES:
        raise DataError(
            f"{path} is an annotation file. Give its recording or directory instead, and --tier."
        )
    if path.is_file() and _is_text_file(path):
        return read_manifest(path, rules)
    files = find_relative_paths(path, AUDIO_SUFFIXES, "audio", skipped)
    if path.is_dir():
        return SourceManifest(path, path, _remove_conversion_sources(files, skipped), is_tree=True)
    return SourceManifest(path, path.parent, files)


def _remove_conversion_sources(files: list[str], skipped: list[str]) -> list[str]:
    """Remove each video, M4A or similar file that has a converted copy with the same stem."""
    others = {file for file in files if not file.lower().endswith(_PREFERRED_SUFFIXES)}
    if not others:
        return files
    ranks = {file: (file in others) + file.lower().endswith(_VIDEO_SUFFIXES) for file in files}
    by_rank = sorted(files, key=ranks.__getitem__, reverse=True)
    best_ranks = {file.rpartition(".")[0]: ranks[file] for file in by_rank}
    originals = {file for file in others if ranks[file] > best_ranks[file.rpartition(".")[0]]}
    if originals:
        logger.info("Using the converted audio of files such as %s.", min(originals))
    skipped += sorted(originals)
    return [file for file in files if file not in originals]


def _is_text_file(path: Path) -> bool:
    if path.suffix.lower() in AUDIO_SUFFIXES:
        return False
    try:
        read_header(path)
        return False
    except (AudioError, ImportError):  # a GPU image may lack PyAV
        if path.suffix.lower() in _TEXT_SUFFIXES:
            return True
    try:
        return path.stat().st_size < _MAX_SNIFFED_BYTES and bool(read_text(path))
    except UserError:
        return False


def _apply_annotations(manifest: SourceManifest, tier: str | None) -> SourceManifest:
    """Replace each file by the intervals of `tier`, or of the only tier if `tier` is None."""
    selections = manifest.get_selections()
    if any(manifest.get_column("text")) or any(part.has_times for part in selections):
        return manifest  # explicit metadata takes precedence
    paths = [manifest.directory / file for file in manifest.files]
    if tier is None and any(map(Transcripts().read_text, filter(Path.is_file, paths))):
        return manifest
    annotations = _find_annotations(paths)
    files = [file for group in annotations.values() for file in group]
    if not files and tier is None:
        return manifest
    labels = sorted({item.label for file in files for item in file.tiers if item.intervals})
    query = tier or (labels[0] if len(labels) == 1 else "")

    indices, segments, texts, speakers, skipped = [], [], [], [], []
    for index, path in enumerate(paths):
        rows = _read_tier_rows(path, annotations.get(path, []), query) if query else []
        skipped += [] if rows else [path]
        for start, stop, text, speaker, tier_name in rows:
            indices.append(index)
            segments.append(selections[index]._replace(start=start, end=stop, variant=tier_name))
            texts.append(text)
            speakers.append(speaker)
    if not indices:
        problem = f"no text in a tier called '{tier}'" if tier else f"{len(labels)} tiers with text"
        raise DataError(
            f"The TextGrid and ELAN files of {manifest.source} have {problem}. Select the "
            f"transcription with --tier: {', '.join(labels)[:1000] or 'all tiers are empty'}."
            if files
            else f"--tier is '{tier}', but no recording of {manifest.source} has a TextGrid or "
            "ELAN file beside it. Give each annotation file the name of its recording."
        )
    if skipped:
        logger.warning(
            "Skipped %d of %d recordings that have no text in tier '%s', such as %s.",
            *(len(skipped), len(paths), query, skipped[0]),
        )
    manifest = manifest.select_rows(indices)
    manifest.selections = segments
    manifest.columns.pop("id", None)
    pairs = zip(speakers, manifest.get_column("speaker"), strict=True)
    manifest.columns |= {"text": texts, "speaker": [name or default for name, default in pairs]}
    return manifest


def _find_annotations(paths: list[Path]) -> dict[Path, list[Annotations]]:
    """Match audio files to sibling annotation files, by stem or else by ELAN's linked media."""
    paths_by_stem: dict[Path, dict[str, Path]] = defaultdict(dict)
    for path in paths:
        paths_by_stem[path.parent][normalise_unicode(path.stem).lower()] = path
    annotations = defaultdict(list)
    for directory, audio_paths in paths_by_stem.items():
        for path in sorted(directory.glob("[!.]*")):
            suffix = path.suffix.lower()
            audio = audio_paths.get(normalise_unicode(path.stem).lower())
            if suffix == ".eaf" or (audio and suffix in ANNOTATION_SUFFIXES):
                file = read_annotations(path)
                linked = (audio_paths.get(Path(name).stem.lower()) for name in file.media_offsets)
                if audio := audio or next(filter(None, linked), None):
                    annotations[audio].append(file)
    return annotations


def _read_tier_rows(
    audio: Path, files: list[Annotations], query: str
) -> list[tuple[float, float, str, str, str]]:
    """Return (start, stop, text, speaker, tier name) for each interval of the matching tiers."""
    candidates = {}
    for file in sorted(files, key=lambda file: file.path.suffix.lower()):  # ELAN has participants
        tiers, offset = file.select_tiers(query), file.get_offset(audio.name)
        # With one tier per speaker and no participants, the tier's name identifies the speaker.
        if rows := sorted(
            (start + offset, stop + offset, text, speaker or (name if len(tiers) > 1 else ""), name)
            for name, _, speaker, intervals in tiers
            for start, stop, text in intervals
        ):
            candidates[file.path] = rows
    if len({tuple(row[2] for row in rows) for rows in candidates.values()}) > 1:
        raise DataError(
            f"{' and '.join(map(str, candidates))} give different texts for {audio} in tier "
            f"'{query}'. Move the outdated file to another directory."
        )
    return next(iter(candidates.values()), [])


def assign_recording_names(manifests: list[SourceManifest]) -> list[str]:
    """Return a name for each row of `manifests`: its id or relative path, with an extension.

    With several sources, a directory tree's paths are prefixed with its name, and all other paths
    are relative to their common directory.

    Raises:
        DataError: An id is not a valid relative path.
    """
    if len(manifests) == 1 and manifests[0].is_tree and not manifests[0].selections:
        return manifests[0].files
    prefixes = _compute_prefixes(manifests) if len(manifests) > 1 else [""]
    names: list[str] = []
    for manifest, prefix in zip(manifests, prefixes, strict=True):
        paths = [prefix + file for file in manifest.files] if prefix else manifest.files
        # Outputs below a hidden directory, such as .cache, would be skipped when they are read.
        paths = [_HIDDEN_DIRECTORY_DOT.sub("_", p) if "/." in f"/{p}" else p for p in paths]
        names += (
            _assign_row_names(manifest, paths) if manifest.columns or manifest.selections else paths
        )
    return names


def _compute_prefixes(manifests: list[SourceManifest]) -> list[str]:
    """Return each source's directory name or, for lists and equal names, its relative path."""
    prefixes: dict[int, str] = {}
    for is_tree in (True, False):
        directories = {
            index: PurePath(os.path.abspath(manifest.directory))  # noqa: PTH100
            for index, manifest in enumerate(manifests)
            if manifest.is_tree == is_tree
        }
        names = [f"{directory.name}/" for directory in directories.values()]
        if names and not (is_tree and len(set(names)) == len(names)):
            _, paths = split_common_directory([str(path / "_") for path in directories.values()])
            names = [path.removesuffix("_") for path in paths]
        prefixes |= dict(zip(directories, names, strict=True))
    return [prefixes[index] for index in range(len(manifests))]


def _assign_row_names(manifest: SourceManifest, paths: list[str]) -> list[str]:
    """Use each row's id. Rows without one that share a file get their times and channel."""
    ids = manifest.get_column("id")
    if not any(ids) and len(set(paths)) == len(paths) and all(map(has_audio_suffix, paths)):
        return paths
    row_counts, scale = Counter(paths), 1 if manifest.times_in_samples else 1000
    first_variants: dict[str, str] = {}
    names = []
    for path, row_id, selection in zip(paths, ids, manifest.get_selections(), strict=True):
        stem, suffix = os.path.splitext(path)  # noqa: PTH122
        if row_id:
            if _INVALID_ID.search(row_id):
                raise DataError(
                    f"{manifest.source} has the id '{row_id}', which cannot name a file. Remove "
                    "empty path components and leading dots from it."
                )
            stem = row_id.removesuffix(suffix)
        elif row_counts[path] > 1:
            if selection.has_times:
                times = selection.start or 0, selection.end or 0
                stem += "".join(f"_{round(scale * time):07}" for time in times)
            if selection.channel_label:  # the list [0, 2] becomes 0+2
                stem += "_channel" + re.sub(", ?", "+", selection.channel_label.strip("[]"))
            if first_variants.setdefault(stem, selection.variant) != selection.variant:
                stem += "_" + re.sub(r"\W", "_", selection.variant)
        names.append(stem + (".wav" if selection.byte_offset else suffix or ".wav"))
    return names
