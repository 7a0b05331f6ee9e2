"""Window sampling, on a corpus in which every sample identifies its file."""

from collections import Counter

import numpy as np
import pytest
import soundfile
import torch

from cpc_audio import UserError
from cpc_audio.corpus.index import index_corpus
from cpc_audio.data.splits import create_segments
from cpc_audio.data.windows import (
    DeviceWindowSampler,
    UnreadableFiles,
    WindowSampler,
    create_samplers,
)


def write_audio(path, samples, rate=16000):
    path.parent.mkdir(parents=True, exist_ok=True)
    soundfile.write(path, samples, rate, subtype="FLOAT")


@pytest.fixture
def numbered(tmp_path):
    """Three speakers with 20 short files each. Every sample of a file equals the file's number."""
    for number in range(60):
        path = tmp_path / f"speaker{number // 20}" / f"{number}.wav"
        write_audio(path, np.full(500 + 10 * number, number, np.float32))
    return index_corpus(tmp_path)


def test_short_files_are_all_sampled_and_splits_are_disjoint(numbered):
    sampled = []
    for sampler in create_samplers(numbered):
        windows, _ = sampler.sample_windows([2000] * 200, np.random.default_rng(0))
        assert all(len(window) == 2000 and len(set(window // 20)) == 1 for window in windows)
        sampled.append(set(np.concatenate(windows)))
    assert sampled[0] | sampled[1] == set(range(60))
    assert sampled[1] and not sampled[0] & sampled[1]


def test_speakers_below_min_ring_length_share_one_ring(numbered):
    sampler, _ = create_samplers(numbered, min_ring_length=30_000)
    assert set(sampler.sample_window(40_000, np.random.default_rng(0)) // 20) == {0, 1, 2}


def test_speaker_ids_fall_back_to_recordings(numbered, tmp_path):
    for corpus, files_per_id in ((numbered, 20), (index_corpus(tmp_path / "speaker1"), 1)):
        sampler, _ = create_samplers(corpus, min_ring_length=30_000)
        windows, ids = sampler.sample_windows([9] * 60, np.random.default_rng(0))
        expected = [window[0] // files_per_id for window in windows]
        assert len(set(zip(expected, ids, strict=True))) == len(set(expected)) == len(set(ids)) > 2


def test_one_speaker_batches_cover_all_speakers(numbered):
    sampler, _ = create_samplers(numbered)
    speakers = []
    for seed in range(20):
        windows, _ = sampler.sample_windows(
            [900] * 8, np.random.default_rng(seed), one_speaker=True
        )
        speakers.append(set(np.concatenate(windows) // 20))
    assert all(len(batch) == 1 for batch in speakers) and set.union(*speakers) == {0, 1, 2}


def test_pairs_share_a_recording_and_overlap_only_if_it_is_short(tmp_path):
    for number in range(1, 13):
        write_audio(tmp_path / f"{number}.wav", 10_000.0 * number + np.arange(900 + 200 * number))
    sampler, _ = create_samplers(index_corpus(tmp_path))
    windows = np.stack(sampler.sample_pairs([1000] * 200, np.random.default_rng(0)))
    first, second = windows[::2], windows[1::2]
    numbers = first[:, 0] // 10_000
    assert (np.concatenate([first, second], 1) // 10_000 == numbers[:, None]).all()
    assert len(set(numbers)) > 8
    assert np.array_equal(first[:, -1] < second[:, 0], 900 + 200 * numbers >= 2000)


def test_device_windows_match_file_windows_and_skip_unreadable_files(numbered, tmp_path):
    (tmp_path / "speaker0" / "7.wav").write_bytes(b"overwritten")
    from_files = WindowSampler(create_segments(numbered.recordings), UnreadableFiles(numbered))

    def sample_rows(sampler):
        rng = np.random.default_rng(0)
        windows = sampler.sample_windows([100, 3000] * 40, rng)[0]
        windows += sampler.sample_pairs([300, 900] * 10, rng)
        return sampler.load_rows(sampler.stack_windows(windows, 3100), 3100)

    actual = sample_rows(DeviceWindowSampler(from_files, torch.device("cpu")))
    assert torch.equal(actual, sample_rows(from_files))
    assert 7 not in actual and 8 in actual


def test_dataset_windows_match_file_windows(tmp_path):
    rng, rates = np.random.default_rng(0), [16000, 8000, 44100, 16000]
    waveforms = [rng.uniform(-1, 1, rate // 4).astype(np.float32) for rate in rates]
    for number, (waveform, rate) in enumerate(zip(waveforms, rates, strict=True)):
        write_audio(tmp_path / f"{number}.wav", waveform, rate)
    entry = {"audio": {"array": waveforms[2], "sampling_rate": 44100}}
    dataset = [waveforms[0], (waveforms[1][None], 8000, "text"), entry, (waveforms[3], 7)]
    actual, expected = (
        create_samplers(index_corpus(audio))[0].sample_windows([3000] * 9, np.random.default_rng(0))
        for audio in (dataset, tmp_path)
    )
    np.testing.assert_allclose(actual[0], expected[0], atol=1e-6)
    with pytest.raises(UserError, match="1272"):  # either a sample rate or a label
        index_corpus([(waveforms[0], 1272)])


@pytest.mark.parametrize("min_ring_length", [0, 3000])
def test_windows_match_concatenated_audio_of_each_speaker(tmp_path, min_ring_length):
    rng = np.random.default_rng(0)
    # A speaker recurs in a later directory, and the longest file is cut into segments.
    sizes = {"a/7-1-0": 900, "a/9-1-0": 700, "b/3-1-0": 9000, "b/7-1-1": 800, "c/5-1-0": 2500}
    for name, size in sizes.items():
        write_audio(tmp_path / f"{name}.wav", rng.uniform(-1, 1, size))
    corpus = index_corpus(tmp_path, speaker_level="name")
    totals, rings = Counter(), {}
    for recording in corpus.recordings:
        totals[recording.speaker] += recording.length
    for recording in corpus.recordings:
        key = recording.speaker if totals[recording.speaker] >= min_ring_length else None
        rings.setdefault(key, []).extend(soundfile.read(recording.path)[0])
    positions = [(ring, start) for ring in rings.values() for start in range(len(ring))]
    sampler = WindowSampler(
        create_segments(corpus.recordings), UnreadableFiles(corpus), min_ring_length
    )
    rng = np.random.default_rng(1)
    for window in sampler.sample_windows([2000] * 30, np.random.default_rng(1))[0]:
        ring, start = positions[rng.integers(0, len(positions))]
        np.testing.assert_array_equal(
            window, np.take(ring, range(start, start + 2000), mode="wrap")
        )
