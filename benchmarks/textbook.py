"""Baselines: each task as it is usually written, with stock PyTorch modules in fp32."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import soundfile
import torch
from flops import list_convolutions
from processes import read_clock
from timing import measure_median_seconds
from torch import Tensor, nn
from torch.nn import functional as F
from torchaudio.functional import resample

from cpc_audio.config import PRESETS, ModelConfig
from cpc_audio.energy.settings import EBM_PRESETS
from cpc_audio.frames import HOP, SAMPLE_RATE
from cpc_audio.models.loading import load_network

NEGATIVE_COUNT = 10
MODEL_NAME = "small-v3"
"""The pretrained model that has the architecture of `Network`, and so is compared with it."""


class Network(nn.Module):
    """Convolutions without normalisation and a recurrent network, with the sizes of `config`."""

    def __init__(self, config: ModelConfig) -> None:
        super().__init__()
        self.encoder = nn.Sequential()
        for input_width, output_width, kernel, stride in list_convolutions(config):
            padding = (kernel - stride + 1) // 2
            convolution = nn.Conv1d(input_width, output_width, kernel, stride, padding)
            self.encoder.extend([convolution, nn.ReLU()])
        recurrent_type = nn.GRU if config.context == "gru" else nn.LSTM
        width, hidden = config.context_width, config.readout_width
        self.context = recurrent_type(
            config.widths[-1], width, config.context_layers, batch_first=True
        )
        self.has_readout = hidden > 0
        if self.has_readout:
            self.linear = nn.Linear(width, width)
            self.mlp = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, width))

    def forward(self, samples: Tensor, state: Tensor | None = None) -> tuple[Tensor, Tensor]:
        """Map (batch, samples) to (batch, frames, width) features and the next recurrent state."""
        contexts, state = self.context(self.encode(samples), state)
        return self.linear(contexts) + self.mlp(contexts) if self.has_readout else contexts, state

    def encode(self, samples: Tensor) -> Tensor:
        """Map (batch, samples) to (batch, frames, width) encoder frames."""
        return self.encoder(samples[:, None]).mT


def time_paper_step(device: str, batch_size: int, repeat_count: int) -> float:
    """Return the seconds of one InfoNCE step of the paper's network, without data loading."""
    model, window_frames = PRESETS["paper"].model, PRESETS["paper"].batch.window_frames
    network = Network(model)
    predictors = [
        nn.Linear(model.context_width, model.widths[-1], False) for _ in model.steps_ahead
    ]
    modules = nn.ModuleList([network, *predictors]).to(device)
    optimiser = torch.optim.Adam(modules.parameters(), 2e-4)
    samples = 0.05 * torch.randn(batch_size, window_frames * HOP, device=device)

    def run_step() -> None:
        frames = network.encode(samples)
        contexts = network.context(frames)[0][:, : -model.last_step]
        all_frames, losses = frames.flatten(0, 1), []
        for offset, predictor in zip(model.steps_ahead, predictors, strict=True):
            shape = *contexts.shape[:2], NEGATIVE_COUNT
            negatives = all_frames[torch.randint(len(all_frames), shape, device=device)]
            positives = frames[:, offset : offset + contexts.shape[1], None]
            candidates = torch.cat([positives, negatives], 2)
            scores = (candidates * predictor(contexts)[:, :, None]).sum(3)
            losses.append(-scores.log_softmax(2)[..., 0].mean())
        optimiser.zero_grad()
        torch.stack(losses).mean().backward()
        optimiser.step()

    return measure_median_seconds(run_step, torch.device(device), repeat_count)


def time_tutorial_step(device: str, pixel_count: int, repeat_count: int) -> float:
    """Return the seconds of one step of an MLP that separates images from uniform noise."""
    config = EBM_PRESETS["tutorial"]
    width = config.model.width
    network = nn.Sequential(nn.Linear(pixel_count, width), nn.ReLU(), nn.Linear(width, 1))
    optimiser = torch.optim.Adam(network.to(device).parameters())
    images = torch.rand(config.batch.batch_size, pixel_count, device=device)

    def run_step() -> None:
        noise = torch.rand_like(images) * 2 - 1
        optimiser.zero_grad()
        (F.softplus(-network(images)) + F.softplus(network(noise))).mean().backward()
        optimiser.step()

    return measure_median_seconds(run_step, torch.device(device), repeat_count)


def load_config() -> ModelConfig:
    """Return the configuration of `MODEL_NAME`."""
    return load_network(MODEL_NAME).config


@torch.no_grad()
def extract(audio: str | Path, out: str | Path, device: str) -> None:
    """Extract the FLAC files in `audio` to `out` one at a time, at the sizes of `MODEL_NAME`."""
    network = Network(load_config()).to(device)
    Path(out).mkdir()
    for path in Path(audio).rglob("*.flac"):
        channels, rate = soundfile.read(path, dtype="float32", always_2d=True)
        samples = resample(torch.from_numpy(channels).to(device).mean(1), rate, SAMPLE_RATE)
        features, _ = network(samples[None])
        np.save(Path(out, path.stem), features[0].cpu().numpy())


@torch.no_grad()
def time_clip(device: str, seconds: int, repeat_count: int) -> float:
    """Return the median seconds to extract a clip of `seconds` that is in memory."""
    network = Network(load_config()).to(device)
    clip = 0.05 * torch.randn(1, seconds * SAMPLE_RATE)
    return measure_median_seconds(
        lambda: network(clip.to(device))[0].cpu(), torch.device(device), repeat_count
    )


@torch.no_grad()
def time_chunk(device: str, sample_count: int, repeat_count: int) -> float:
    """Return the median seconds for one chunk on one thread.

    Each chunk is zero-padded, which is less work than the exact context that a stream keeps.
    """
    torch.set_num_threads(1)
    network, state = Network(load_config()).to(device), None
    chunk = 0.05 * torch.randn(1, sample_count)

    def push_chunk() -> Tensor:
        nonlocal state
        features, state = network(chunk.to(device), state)
        return features.cpu()

    return measure_median_seconds(push_chunk, torch.device(device), repeat_count)


def probe(features: str, labels: str, test_list: str | None = None) -> dict[str, float]:
    """Fit scikit-learn's default logistic regression on the splits that `cpc_audio.probe` uses.

    Returns:
        "accuracy", "train_frames", and "seconds", which excludes loading the features.
    """
    from sklearn.exceptions import ConvergenceWarning
    from sklearn.linear_model import LogisticRegression
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import StandardScaler

    from cpc_audio.evaluation.feature_set import FeatureSet
    from cpc_audio.evaluation.probe.splits import split_dataset
    from cpc_audio.labels.label_files import UNLABELLED

    def load_examples(files: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
        frames = [np.load(Path(features, file.name))[: len(file.labels)] for file in files]
        phones = np.concatenate([file.labels for file in files])
        return np.concatenate(frames)[phones != UNLABELLED], phones[phones != UNLABELLED]

    split = split_dataset(FeatureSet.open(Path(features)), "phone", labels, test_list=test_list)
    train, test = load_examples(split.training), load_examples(split.test)
    start_time = read_clock()
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        model = make_pipeline(StandardScaler(), LogisticRegression()).fit(*train)
    accuracy, seconds = model.score(*test), read_clock() - start_time
    return {"accuracy": accuracy, "seconds": seconds, "train_frames": len(train[1])}
