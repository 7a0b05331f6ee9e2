import copy
import re
import runpy
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from idx import write_idx_directory
from random_models import build_random_model
from torch import nn
from torch.nn import functional as F
from workload import shrink_everything

import cpc_audio
from cpc_audio.energy.mnist import ImageDataset, load_bundled_digits, load_mnist
from cpc_audio.energy.networks import build_energy_model, load_energy_model
from cpc_audio.energy.settings import EBM_PRESETS
from cpc_audio.energy.tasks import PixelTask, TutorialTask, build_stratified_noise, sample_pixels
from cpc_audio.energy.train import run_digits_demo
from cpc_audio.runs.directory import RunDirectory

CPU = torch.device("cpu")
SMALL = {"width": 16, "depth": 1, "batch_size": 64, "noise_ratio": 8, "wandb": "disabled"}


@pytest.fixture(scope="module")
def digits(tmp_path_factory):
    """scikit-learn's digits, as IDX files with 256 grey levels."""
    images = load_bundled_digits()
    directory = tmp_path_factory.mktemp("digits")
    return write_idx_directory(directory, images.train[:300] * 15, images.test[:20] * 15)


@pytest.fixture
def skip_plots(monkeypatch):
    monkeypatch.setattr("cpc_audio.energy.train.write_samples_and_plots", lambda run, *_: run.path)


@pytest.mark.parametrize("ratio", [1, 5, 64])
def test_stratified_noise_has_full_support_and_exact_probabilities(ratio):
    sets, probabilities = build_stratified_noise(np.array([10**7, *[0] * 254, 10**5]), ratio)
    assert sets.shape[1] == ratio and probabilities.min() > 0
    np.testing.assert_allclose(np.bincount(sets.ravel()) / sets.size, probabilities)


def test_sample_pixels_oversamples_foreground_without_bias():
    images, rng = np.zeros((3, 8, 8), np.uint8), np.random.default_rng(0)
    images[:, 3:5, 4] = 200
    indices, weights = sample_pixels(images, 100_000, rng)
    assert (images.ravel()[indices] > 0).mean() > 4 * (images > 0).mean()
    np.testing.assert_allclose(np.bincount(indices, weights) / 100_000, 1 / images.size, rtol=0.02)


def test_pixel_loss_matches_exhaustive_nce_loss():
    image = np.array([[[0, 0, 0, 0], [0, 0, 3, 1], [0, 0, 0, 2]]], np.uint8)
    model, images = build_random_model((3, 4), 4), ImageDataset(image.repeat(9, 0), image, levels=4)
    # With a multiple of 16, systematic sampling would select the same pixels in every copy.
    config = EBM_PRESETS["pixelwise"].replace_settings(batch_size=50_001, noise_ratio=3)
    task = PixelTask(model, images, config, CPU, torch.float32)
    noise = 3 * torch.tensor(build_stratified_noise(np.bincount(image.ravel()) * 8, 3)[1])
    pixels = torch.from_numpy(image)
    components = model.mixture.assign_components(pixels).expand(12)
    p = (-model(model.get_contexts(pixels)[0], torch.arange(12), components)).exp()
    data_terms = (p / (p + noise)).log()[range(12), image.ravel().tolist()]
    expected = -(data_terms + (noise * (noise / (p + noise)).log()).sum(1)).mean()
    assert task.loss_and_metrics(task.batch(0))["loss"].item() == pytest.approx(
        expected.item(), rel=0.01
    )


def test_tutorial_preset_matches_reference_implementation(digits, tmp_path, capsys, skip_plots):
    config, images = EBM_PRESETS["tutorial"], load_mnist(digits)
    model = build_energy_model(config.model, (8, 8), 256)
    task = TutorialTask(model, images, config, CPU)
    network = nn.Sequential(nn.Linear(64, 128), nn.ReLU(), nn.Linear(128, 1))
    network.load_state_dict(copy.deepcopy(model.logit.state_dict()))
    optimiser, batches = torch.optim.Adam(network.parameters(), lr=1e-3), []
    for step in range(6):
        pixels, noise = task.batch(step)
        data = pixels.flatten(1) / 127.5 - 1
        assert noise.shape == data.shape and -1 <= noise.min() < -0.99 and 0.99 < noise.max() <= 1
        batches.append(data)
        optimiser.zero_grad()
        (-F.logsigmoid(network(data)).mean() - F.logsigmoid(-network(noise)).mean()).backward()
        optimiser.step()
    assert [len(batch) for batch in batches] == [128, 128, 44] * 2
    scaled = torch.from_numpy(images.train).flatten(1) / 127.5 - 1
    torch.testing.assert_close(torch.cat(batches[3:]).sort(0).values, scaled.sort(0).values)

    cpc_audio.ebm(tmp_path, data=digits, preset="tutorial", steps=6, wandb="disabled", device="cpu")
    task.module = load_energy_model(tmp_path)
    torch.testing.assert_close(task.module.logit(data), network(data), atol=1e-4, rtol=0)
    z = task.loss_and_metrics((pixels, noise))["log_z"].exp()
    torch.testing.assert_close(z, network(noise).exp().mean(), atol=1e-4, rtol=0)
    log = capsys.readouterr().err
    assert "Epoch 1: loss" in log and "Epoch 2: loss" in log and "estimate of Z" in log


def test_demo_learns_self_normalised_density(tmp_path):
    result = run_digits_demo(tmp_path, wandb="disabled")
    assert result["test_bits_per_dim"] < result["independent_bits_per_dim"] - 0.2
    assert result["exact"] and result["test_abs_log_z"] < 0.15
    assert RunDirectory(tmp_path).read_result("ebm") == result
    samples = np.load(tmp_path / "samples.npy")
    assert (samples.shape, samples.dtype) == ((1000, 8, 8), np.uint8)
    assert np.array_equal(samples, load_energy_model(tmp_path).sample(1000, seed=0))
    assert samples.mean() == pytest.approx(load_bundled_digits().train.mean(), rel=0.1)
    for name in ("samples", "completions", "energies", "log_z"):
        assert (tmp_path / "pictures" / f"{name}.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize("preset", EBM_PRESETS)
def test_ebm_resume_after_crash_is_exact(preset, digits, tmp_path, cli, monkeypatch, skip_plots):
    options = {"data": digits, "preset": preset, "steps": 9, "checkpoint_every": 4, "seed": 3}
    options |= SMALL | {"device": "cpu"}
    reference = cpc_audio.ebm(tmp_path / "reference", **options)
    task_class = PixelTask if preset == "pixelwise" else TutorialTask
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(task_class, "should_validate", lambda _, step: 1 / (step - 6) > 9)
        cpc_audio.ebm(tmp_path / "interrupted", **options)
    resumed = cli("ebm", "--out", tmp_path / "interrupted", "--resume", "--device", "cpu", "--json")
    assert "Resuming at step 4" in resumed.err
    assert resumed.json()["test_bits_per_dim"] == reference["test_bits_per_dim"]
    weights = [
        load_energy_model(tmp_path / name).state_dict() for name in ("reference", "interrupted")
    ]
    torch.testing.assert_close(*weights, atol=0, rtol=0)


def test_incompatible_run_or_data_is_rejected(digits, speech, tmp_path, cli, skip_plots):
    run, blank = tmp_path / "run", np.zeros((5, 4, 4), np.uint8)
    other = write_idx_directory(tmp_path / "other", blank, blank)
    cpc_audio.ebm(run, data=digits, steps=2, **SMALL)
    for arguments, cause in [
        (("ebm", "--out", run, "--data", digits), "--resume"),
        (("ebm", "--out", run, "--resume", "--data", other), "images.count was 300"),
        (("ebm", "--out", run, "--resume", "--noise-ratio", 9), "noise_ratio was 8"),
        (("ebm", "--out", tmp_path / "new", "--data", other, "--init-from", run), "has image size"),
        (("train", speech, "--out", run, "--resume"), "a run of kind 'energy'"),
        (("extract", speech, "--out", tmp_path / "new", "--model", run), "an energy model"),
    ]:
        result = cli(*arguments)
        assert result.status == 2 and cause in result.err


def test_init_from_loads_weights(digits, tmp_path, cli, skip_plots):
    first = cpc_audio.ebm(tmp_path / "first", data=digits, steps=20, **SMALL)
    flags = "--steps", 1, "--learning-rate", 1e-12, "--wandb", "disabled"
    result = cli(
        "ebm", "--data", digits, "--out", tmp_path / "b", "--init-from", first["model"], *flags
    )
    assert f"{first['test_bits_per_dim']:.3f} bits/dim, exactly normalised" in result.out


def test_mnist_recipe_reports_both_presets(digits, tmp_path, monkeypatch, capsys):
    shrink_everything(monkeypatch)
    flags = ["--data", str(digits), "--out", str(tmp_path), "--steps", "3", "--wandb", "disabled"]
    monkeypatch.setattr(sys, "argv", ["recipe", *flags])
    runpy.run_path(str(Path(__file__).parents[2] / "recipes/mnist_ebm.py"), run_name="__main__")
    table = capsys.readouterr().out
    for preset in EBM_PRESETS:
        result = RunDirectory(tmp_path / preset).read_result("ebm")
        assert f"{result['test_bits_per_dim']:.3f}  {preset}" in table
        assert (tmp_path / preset / "pictures" / "log_z.png").exists()
    assert re.search(r"[01]\.\d{3}  crops of a photograph", table)
