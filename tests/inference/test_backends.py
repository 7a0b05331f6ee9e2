"""The ONNX and PyTorch backends agree, and a stale graph is never used."""

import copy
import multiprocessing
import pickle
import subprocess
import sys
import threading
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
import soundfile
import torch
from children import Child
from conftest import TINY
from numpy.testing import assert_allclose
from torch import nn

import cpc_audio
from cpc_audio.config import Config
from cpc_audio.errors import UserError
from cpc_audio.inference import batching, framing, selection, waveforms
from cpc_audio.inference.onnx_backend import OnnxBackend
from cpc_audio.inference.torch_backend import TorchBackend
from cpc_audio.models.cpc import CPC
from cpc_audio.models.loading import BUNDLED_MODELS

AUDIO = np.random.default_rng(0).normal(0, 0.05, 8000).astype(np.float32)


@pytest.fixture
def model():
    return CPC(Config().replace_settings(**TINY).model)


def assert_matches_forward(features, model, audio=AUDIO):
    expected = model(torch.from_numpy(audio)[None])[0].detach()
    assert_allclose(features, expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", BUNDLED_MODELS)
def test_bundled_models_use_onnx_backend(name):
    model = cpc_audio.load_model(name)
    assert isinstance(model.get_backend("context"), OnnxBackend)
    assert_matches_forward(model.extract(AUDIO), model)


def test_bidirectional_model_uses_onnx_backend(monkeypatch):
    monkeypatch.setattr(framing, "MAX_CHUNK_FRAMES", 1)
    model, audio = CPC(Config().replace_settings(**TINY, directions=2).model), np.tile(AUDIO, 5)
    assert isinstance(model.get_backend("context"), OnnxBackend)
    assert_matches_forward(model.extract(audio), model, audio)


def test_onnx_backend_tracks_changed_weights_and_attributes(model):
    stream = model.stream()
    model.context.network.weight_hh_l0.data[3] += 1
    assert_matches_forward(model.extract(AUDIO), model)
    assert_matches_forward(np.concatenate([stream.push(AUDIO), stream.flush()]), model)
    model.encoder.pre_emphasis = 0.5
    assert_matches_forward(model.extract(AUDIO), model)
    assert isinstance(model.get_backend("context"), OnnxBackend)


def test_custom_layer_uses_torch_backend_in_eval_mode(model):
    class Branching(nn.Module):
        def forward(self, frames):
            return nn.functional.dropout(
                frames if frames.max() > 9 else -frames, 0.5, self.training
            )

    model.encoder.layers.append(Branching())
    assert isinstance(model.get_backend("context"), TorchBackend)
    features = model.extract(AUDIO)
    assert all(module.training for module in model.modules())
    assert_matches_forward(features, model.eval())


def test_inaccurate_graph_falls_back_to_torch_with_warning(model, monkeypatch, caplog):
    monkeypatch.setattr("cpc_audio.inference.tracing.TOLERANCE", -1)
    model.context.network.bias_hh_l0.data += 0.123
    assert isinstance(model.get_backend("context"), TorchBackend)
    assert "differs from PyTorch" in caplog.text


def test_cached_graph_is_rejected_after_code_patch(model, tmp_path, monkeypatch):
    model.save(tmp_path / "m.safetensors")
    model = cpc_audio.load_model(tmp_path / "m.safetensors")
    for gain in 100.0, -100.0:
        monkeypatch.setattr(selection, "_memory_cache", deque())  # simulates a new process
        monkeypatch.setattr("cpc_audio.models.encoder.INPUT_GAIN", gain)
        assert_matches_forward(model.extract(AUDIO), model)


def test_model_and_stream_are_copyable_after_use(model):
    stream = model.stream()
    first = stream.push(AUDIO[:3000])
    for stream_copy in copy.deepcopy(stream), pickle.loads(pickle.dumps(stream)):
        assert_matches_forward(
            np.concatenate([first, stream_copy.push(AUDIO[3000:]), stream_copy.flush()]), model
        )
    assert_matches_forward(pickle.loads(pickle.dumps(model)).extract(AUDIO), model)


@pytest.mark.skipif(sys.platform != "linux", reason="forks")
def test_onnx_backend_works_after_fork(model):
    expected = model.extract(AUDIO)
    with multiprocessing.get_context("fork").Pool(1) as pool:
        assert np.array_equal(pool.apply_async(model.extract, [AUDIO]).get(60), expected)


@pytest.mark.parametrize("thread_count", [1, 3])
def test_extract_list_returns_list(model, monkeypatch, thread_count):
    monkeypatch.setattr(OnnxBackend, "get_thread_count", lambda _: thread_count)
    monkeypatch.setattr(batching, "MIN_THREADED_SAMPLE_COUNT", 0)
    monkeypatch.setattr(batching, "BATCH_SIZE", 2)
    monkeypatch.setattr(framing, "MAX_CHUNK_FRAMES", 7)
    monkeypatch.setattr(waveforms, "CONVERSION_BLOCK_SIZE", 999)
    recordings = [AUDIO[:length] for length in (3000, 0, 8000, 159, 7 * 160, 5000, 4000)]
    results = model.extract([*recordings, torch.tensor(AUDIO)])
    assert [type(features) for features in results] == [np.ndarray] * 7 + [torch.Tensor]
    for features, audio in zip(results, [*recordings, AUDIO], strict=True):
        assert_matches_forward(features, model, audio)
    assert model.extract([]) == []
    assert_matches_forward(model.extract(AUDIO.tolist()), model)
    initial_thread_count = threading.active_count()
    with pytest.raises(UserError, match="NaN"):
        model.extract([AUDIO] * 20 + [np.append(AUDIO, [np.nan])])
    assert threading.active_count() == initial_thread_count


def test_accelerated_backend_decodes_large_batches_concurrently(model, monkeypatch):
    monkeypatch.setattr(batching, "count_cores", lambda: 4)
    backend, batch_shapes = TorchBackend(model, "context", torch.float32), []
    backend.is_accelerated, backend.max_batch_frames = True, 64 * 40
    backend.prepare = lambda samples: batch_shapes.append(samples.shape) or samples
    barrier, initial_thread_count = threading.Barrier(4, timeout=60), threading.active_count()

    def read_blocks(gain):
        barrier.wait()  # raises unless four recordings are being decoded at once
        yield AUDIO * np.linspace(gain, 1, len(AUDIO), dtype=np.float32)

    sources = [batching.AudioSource(len(AUDIO), read_blocks(gain)) for gain in range(64)]
    chunks = list(batching.run_steps(backend, sources))
    assert batch_shapes == [(64, frames * 160 + sum(model.margins)) for frames in (40, 10)]
    features = np.concatenate([rows for chunk, rows in chunks if chunk.source_index == 9])
    assert_matches_forward(features, model, AUDIO * np.linspace(9, 1, len(AUDIO), dtype=np.float32))
    assert threading.active_count() == initial_thread_count


@pytest.mark.parametrize("pair", [(AUDIO, 16_000), (16_000, AUDIO)])
def test_extract_rejects_samples_and_rate_pair(model, pair):
    with pytest.raises(UserError, match="two arguments"):
        model.extract(pair)


def test_int32_chunks_share_one_scale(model, monkeypatch):
    monkeypatch.setattr(waveforms, "CONVERSION_BLOCK_SIZE", 2000)
    fading = (AUDIO * np.repeat([2**24, 2**14], 4000)).astype(np.int32)
    stream = model.stream()
    streamed = np.concatenate([*map(stream.push, np.split(fading, 4)), stream.flush()])
    for features in model.extract(fading), streamed:
        assert_matches_forward(features, model, (fading / 2**23).astype(np.float32))


@pytest.mark.parametrize("backend", ["onnx", "pytorch"])
def test_extract_ignores_callers_reduced_precision(backend):
    model = cpc_audio.load_model()
    if backend == "pytorch":
        model.encoder.register_forward_hook(lambda *_: None)
    expected = model.extract(AUDIO)

    def extract(_):
        with torch.autocast("cpu", torch.bfloat16):
            return model.extract(AUDIO)

    torch.set_float32_matmul_precision("medium")
    try:
        with ThreadPoolExecutor(4) as pool:
            for features in pool.map(extract, range(8)):
                assert_allclose(features, expected, atol=1e-5, rtol=0)
        assert torch.get_float32_matmul_precision() == "medium"
        assert torch.backends.mkldnn.matmul.fp32_precision == "bf16"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_cached_extraction_avoids_torch_and_tracks_new_weights(model, tmp_path, monkeypatch):
    code = """
import sys, cpc_audio
cpc_audio.extract("a.wav", sys.argv[1], "m.safetensors", device="cpu")
sys.exit("torch" in sys.modules)
"""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "cpc_audio.kernels")  # simulates a new process
    soundfile.write("a.wav", AUDIO, 16_000, "FLOAT")
    for iteration in "12":
        model.context.network.weight_hh_l0.data[3] -= 1
        model.save("m.safetensors")
        cpc_audio.extract("a.wav", f"first{iteration}", "m.safetensors", device="cpu")
        subprocess.run([sys.executable, "-c", code, f"second{iteration}"], check=True)
        for run in "first", "second":
            assert_matches_forward(np.load(f"{run}{iteration}/a.npy"), model)


def test_patched_network_is_not_cached_for_other_processes(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    soundfile.write("a.wav", AUDIO, 16_000, "FLOAT")
    model.save("m.safetensors")
    with monkeypatch.context() as patch:
        patch.setattr("cpc_audio.models.encoder.INPUT_GAIN", -100.0)
        patch.setattr(selection, "_memory_cache", deque())
        cpc_audio.extract("a.wav", "patched", "m.safetensors", device="cpu")
    command = "extract a.wav --out later --model m.safetensors --device cpu"
    assert Child(*command.split()).result()[0] == 0
    assert_matches_forward(np.load("later/a.npy"), model)
    assert not np.allclose(np.load("later/a.npy"), np.load("patched/a.npy"), atol=1e-3)


def test_run_directory_named_shipped_does_not_use_bundled_graph(model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delitem(sys.modules, "cpc_audio.kernels")  # simulates a new process
    soundfile.write("a.wav", AUDIO, 16_000, "FLOAT")
    cpc_audio.extract("a.wav", "bundled", "shipped", device="cpu")
    model.save("shipped/model.safetensors")
    cpc_audio.extract("a.wav", "local", Path("shipped"), device="cpu")
    assert_matches_forward(np.load("local/a.npy"), model)


@pytest.mark.parametrize("initial_gain", [0, 1e-6, 1e-3, 1])
@pytest.mark.parametrize(("bits", "shift"), [(16, 0), (24, 0), (32, 0), (16, 16), (24, 8)])
def test_int32_stream_matches_extract(bits, shift, initial_gain):
    model, gains = cpc_audio.load_model("logmel"), np.repeat([initial_gain, 1], 4000)
    integers = (AUDIO * gains * 2 ** (bits - 1)).astype(np.int32) << shift
    expected = model.extract(integers / 2 ** (bits + shift - 1))
    assert_allclose(model.extract(integers), expected, atol=1e-3)
    for declared_bits in None, bits + shift:
        stream = model.stream(bits=declared_bits)
        outputs = [stream.push(chunk) for chunk in np.split(integers, [1, 2, 999, 4000, 6000])]
        final_frames = stream.flush()
        assert_allclose(np.concatenate([*outputs, final_frames]), expected, atol=1e-3)
        if declared_bits or bits + shift == 32:
            assert len(final_frames) == 1


@pytest.mark.parametrize(("bits", "shift"), [(32, 0), (24, 8), (16, 16)])
def test_full_scale_int32_stream_has_no_extra_latency(bits, shift):
    stream = cpc_audio.load_model("logmel").stream()
    integers = (AUDIO * 2 ** (bits - 1)).astype(np.int32) << shift
    assert [len(stream.push(chunk)) for chunk in np.split(integers[:640], 4)] == [0, 1, 1, 1]


def test_right_aligned_int32_stream_is_delayed_only_until_timeout(caplog):
    model = cpc_audio.load_model("logmel")
    stream, integers = model.stream(), (AUDIO * 2**15).astype(np.int32)
    outputs = [stream.push(integers) for _ in range(12)]
    assert list(map(len, outputs)) == [0] * 9 + [499, 50, 50]
    expected = model.extract(np.tile(integers, 12))
    assert_allclose(np.concatenate([*outputs, stream.flush()]), expected, atol=1e-3)
    assert caplog.text.count("bits=") == 1
