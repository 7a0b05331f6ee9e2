"""Smaller networks and iteration counts, for tests that check the wiring and not the accuracy."""

import pytest

REDUCED_CONSTANTS = {
    "cpc_audio.bootstrap.RESAMPLE_COUNT": 20,
    "cpc_audio.energy.plots._SAMPLE_COUNT": 72,
    "cpc_audio.evaluation.probe.linear.MAX_ITERATIONS": 8,
    "cpc_audio.evaluation.probe.mlp.MAX_EPOCHS": 1,
    "cpc_audio.objectives.supervised.VALIDATION_BATCH_COUNT": 1,
    "cpc_audio.objectives.task.VALIDATION_BATCH_COUNT": 1,
    "cpc_audio.recognition.scoring._MAX_TUNING_SECONDS": 1,
    "cpc_audio.recognition.task._STANDARDISATION_FRAMES": 100,
    "cpc_audio.report.excerpts.MAX_POINT_COUNT": 20,
}


def reduce_workload(monkeypatch, prefix="cpc_audio."):
    """Apply the entries of `REDUCED_CONSTANTS` whose names start with `prefix`."""
    for name, value in REDUCED_CONSTANTS.items():
        if name.startswith(prefix):
            monkeypatch.setattr(name, value)


def shrink_everything(monkeypatch=None):
    """Reduce the iteration counts, narrow the networks of all presets, and render no figures."""
    from cpc_audio.config import PRESETS
    from cpc_audio.energy.settings import EBM_PRESETS

    monkeypatch = monkeypatch or pytest.MonkeyPatch()
    reduce_workload(monkeypatch)
    monkeypatch.setattr("matplotlib.figure.Figure.savefig", _save_empty_figure)
    # The sum over 65,536 images takes seconds. tests/energy/test_whole_image.py checks it.
    monkeypatch.setattr("cpc_audio.energy.whole_image.compute_exact_log_z", lambda _: 0.0)
    for name, preset in PRESETS.items():
        small_preset = preset.replace_settings(
            widths=(8,) * len(preset.model.widths),
            context_width=8,
            batch_size=2,
            window_frames=32,
            readout_width=min(8, preset.model.readout_width),
        )
        monkeypatch.setitem(PRESETS, name, small_preset)
    for name, preset in EBM_PRESETS.items():
        components = min(2, preset.model.components)
        small_preset = preset.replace_settings(width=8, batch_size=8, components=components)
        monkeypatch.setitem(EBM_PRESETS, name, small_preset)


def _save_empty_figure(figure, file, **options):
    if hasattr(file, "touch"):
        file.touch()
