"""The cache of file lengths, and the memory use of a corpus index."""

import os
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import soundfile

from cpc_audio.audio.decoding import read_header
from cpc_audio.cache import headers
from cpc_audio.corpus.index import index_corpus


@pytest.fixture
def root(tmp_path):
    for number in range(4):
        path = tmp_path / "audio" / f"speaker{number % 2}" / f"{number}.wav"
        path.parent.mkdir(parents=True, exist_ok=True)
        soundfile.write(path, np.zeros(1000 + number), 16_000)
    return tmp_path / "audio"


@pytest.fixture
def run_index(tmp_path, monkeypatch):
    """Index with the cache enabled for few, new files. Return the lengths and the opened names."""
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(headers, "MIN_CACHED_SECONDS", 0)
    monkeypatch.setattr("cpc_audio.cache.signature.SETTLED_SECONDS", -1)
    opened_names = []

    def record_read(path, **options):
        opened_names.append(path.name)
        return read_header(path, **options)

    def run(root):
        opened_names.clear()
        recordings = index_corpus(root).recordings
        return {recording.path.name: recording.length for recording in recordings}, [*opened_names]

    monkeypatch.setattr(headers, "read_header", record_read)
    return run


def test_index_works_without_pyav_and_rereads_headers(run_index, root, monkeypatch):
    expected = run_index(root)
    monkeypatch.setattr("importlib.metadata.Distribution.discover", lambda **_: iter(()))
    assert run_index(root) == expected


def test_second_index_opens_only_changed_files(run_index, root):
    lengths, opened_names = run_index(root)
    assert len(opened_names) == 4 and run_index(root) == (lengths, [])
    # Change the length, but not the inode, size or mtime.
    original = (path := root / "speaker0/0.wav").stat()
    while path.stat().st_ctime_ns == original.st_ctime_ns:
        soundfile.write(path, np.zeros(1000), 8000)
    os.utime(path, ns=(original.st_atime_ns, original.st_mtime_ns))
    assert path.stat().st_size == original.st_size
    (root / "speaker0/2.wav").rename(root / "speaker0/4.wav")
    (root / "speaker1/1.wav").write_text("not audio")
    expected = {"0.wav": 2000, "4.wav": 1002, "3.wav": 1003}
    assert run_index(root) == (expected, ["0.wav", "4.wav", "1.wav"])
    assert run_index(root) == (expected, ["1.wav"])


def test_new_decoder_version_and_recent_files_are_cache_misses(run_index, root, monkeypatch):
    run_index(root)
    monkeypatch.setattr(headers, "get_decoder_version", lambda: b"other")
    assert len(run_index(root)[1]) == 4
    monkeypatch.setattr("cpc_audio.cache.signature.SETTLED_SECONDS", 3600)
    assert [len(run_index(root)[1]) for _ in range(2)] == [4, 4]


@pytest.mark.parametrize(
    "corrupt", [lambda _: b"", lambda data: data[:-16], lambda data: data[:-8] + b"\7" + data[-7:]]
)
def test_corrupt_cache_is_rebuilt(run_index, root, tmp_path, corrupt):
    expected = run_index(root)
    (cache_path,) = (tmp_path / "cache/cpc-audio/lengths").iterdir()
    cache_path.write_bytes(corrupt(cache_path.read_bytes()))
    assert run_index(root) == expected and run_index(root)[1] == []


def test_concurrent_writers_get_correct_lengths(run_index, root):
    with ThreadPoolExecutor(8) as pool:
        actual = [lengths for lengths, _ in pool.map(run_index, [root] * 64)]
    assert actual == [{f"{number}.wav": 1000 + number for number in range(4)}] * 64


def test_cache_is_optional_and_never_inside_corpus(run_index, root, tmp_path, monkeypatch):
    corpus_paths = set(root.rglob("*"))
    (tmp_path / "file").touch()
    for cache_home in (tmp_path / "cache", root / "cache", tmp_path / "file"):
        monkeypatch.setenv("XDG_CACHE_HOME", str(cache_home))
        assert len(run_index(root)[0]) == 4
    assert set(root.rglob("*")) == corpus_paths


def test_archive_entries_are_cached_by_offset(run_index, root):
    contents = [(root / f"speaker0/{number}.wav").read_bytes() for number in (0, 2)]
    (root / "wav.ark").write_bytes(b"a " + contents[0] + b"b " + contents[1])
    offsets, unreadable = [2, len(contents[0]) + 4, 3], {}
    for _ in range(2):
        lengths, *_ = headers.read_headers(
            root / "wav.scp", root, ["wav.ark"] * 3, unreadable, offsets
        )
        assert lengths.tolist() == [1000, 1002, headers.UNKNOWN_LENGTH]
    assert list(unreadable) == [root / "wav.ark:3"]


def test_index_uses_under_150_bytes_per_file(root):
    for number in range(2000):
        (root / f"1-2-{number}.wav").hardlink_to(root / "speaker0/0.wav")
    index_corpus(root)  # excludes imports and interned strings from the measurement
    tracemalloc.start()
    corpus = index_corpus(root)
    allocated_bytes = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert allocated_bytes < 150 * len(corpus.recordings)
