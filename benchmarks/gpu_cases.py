"""The command lines that gpu_check.py runs.

In a command line, {out} is the case's output directory and {inputs} the directory of shared
inputs. gpu_check.py defines the other fields from the device and the size.
"""

from typing import NamedTuple


class Case(NamedTuple):
    """Commands that run once on the CPU and once on the device.

    Attributes:
        commands: `cpc-audio` commands or recipes, separated by "&&".
        measure: What is compared: a key of the last command's JSON result, or a glob pattern of
            .npy files, or FILE:KEY for a JSON file, both relative to {out}. "*" in a dotted key
            selects all values. "stdout" compares the printed text.
        tolerance: The largest accepted difference. For numbers it is relative to the largest
            reference value if that exceeds 1; for text it is the normalised edit distance.
    """

    commands: str
    measure: str
    tolerance: float


_RUN = "--out {out}/run --steps {steps} --wandb disabled --device {device}"
_FP32_RUN = f"{_RUN} --precision fp32"
_TRAIN = "train {inputs}/speech"
_CTC = "ctc {inputs}/speech --test {inputs}/other-speech {head}"
_EBM = "ebm --data {inputs}/digits"
_CLASSIFIER = "train-classifier {inputs}/classes {classifier}"
_BACKGROUND = "--background {inputs}/speech"
_DETECTOR = "--model {inputs}/detector"
_EXTRACT = "extract {inputs}/speech --out {out}/features --device {device}"
_PROBE = "probe {inputs}/features --device {device}"
_CORPUS = f"--train {{inputs}}/speech --labels {{labels}} {_RUN}"

PREPARATION = {
    "features": "extract {inputs}/speech --out {inputs}/features --model mfcc --device cpu",
    "recogniser": "ctc {inputs}/speech {head} --out {inputs}/recogniser --steps 2 "
    "--wandb disabled --device cpu",
    "detector": f"{_CLASSIFIER} {_BACKGROUND} --out {{inputs}}/detector --steps {{steps}} "
    "--wandb disabled --device cpu",
}
"""Commands that create shared inputs on the CPU."""

CASES = {
    "demo": Case(f"demo {_FP32_RUN}", "probes.*.*.accuracy", 0.05),
    "train, report": Case(
        f"{_TRAIN} {_FP32_RUN} && report {{out}}/run", "run/results/train.json:loss", 0.02
    ),
    "train, default precision": Case(f"{_TRAIN} {_RUN}", "loss", 0.05),
    "train, distillation": Case(
        f"{_TRAIN} {_FP32_RUN} --distil-share 1 --teacher shipped", "loss", 0.02
    ),
    "train --preset offline": Case(f"{_TRAIN} {_FP32_RUN} --preset offline", "loss", 0.02),
    "train --preset paper": Case(f"{_TRAIN} {_FP32_RUN} --preset paper", "loss", 0.02),
    "train --preset modified": Case(f"{_TRAIN} {_FP32_RUN} --preset modified", "loss", 0.05),
    "train, export": Case(
        f"{_TRAIN} {_RUN} && export --model {{out}}/run --out {{out}}/model.onnx",
        "largest_error",
        1e-3,
    ),
    "extract, units": Case(
        f"{_EXTRACT} && units {{out}}/features --out {{out}}/units --clusters 8",
        "features/**/*.npy",
        1e-3,
    ),
    "extract --model offline": Case(f"{_EXTRACT} --model offline", "features/**/*.npy", 1e-3),
    "extract --model mfcc, verify": Case(
        f"{_EXTRACT} --model mfcc && verify {{out}}/features", "equal_error_rate", 0.01
    ),
    "probe": Case(f"{_PROBE} --target phone --labels {{labels}}", "accuracy", 0.01),
    "probe --hidden": Case(f"{_PROBE} --target speaker --hidden 16", "accuracy", 0.05),
    "abx": Case("abx {inputs}/features --labels {labels} --device {device}", "across", 0.002),
    "ctc": Case(f"{_CTC} {_FP32_RUN}", "character_error_rate", 0.1),
    "ctc --frozen": Case(f"{_CTC} {_FP32_RUN} --frozen", "character_error_rate", 0.1),
    "transcribe": Case(
        "transcribe {inputs}/other-speech --model {inputs}/recogniser --device {device}",
        "transcripts.*",
        0.02,
    ),
    "align --model": Case(
        "align {inputs}/speech --model {inputs}/recogniser --out {out}/grids --device {device}",
        "aligned",
        0,
    ),
    "train-classifier": Case(f"{_CLASSIFIER} {_FP32_RUN} {_BACKGROUND}", "held_out_accuracy", 0.2),
    "train-classifier --fine-tune": Case(
        f"{_CLASSIFIER} {_FP32_RUN} --fine-tune", "held_out_accuracy", 0.2
    ),
    "classify": Case(
        f"classify {{inputs}}/classes {_DETECTOR} --device {{device}}", "probabilities.*.*", 1e-3
    ),
    "detect": Case(
        f"detect {{inputs}}/classes {_DETECTOR} --threshold 1e-6 --device {{device}}",
        "events.*.score",
        1e-3,
    ),
    "recipes/microphone.py": Case(
        "recipes/microphone.py {inputs}/detector --threshold 1e-6 "
        "--file {inputs}/classes/rising/rising0.wav",
        "stdout",
        0,
    ),
    "ebm": Case(f"{_EBM} {_FP32_RUN}", "test_bits_per_dim", 0.02),
    "ebm --preset tutorial": Case(
        f"ebm --data {{inputs}}/digits {_FP32_RUN} --preset tutorial", "test_bits_per_dim", 0.05
    ),
    "recipes/downstream.py": Case(
        "recipes/downstream.py {inputs}/classes --device {device} --json", "accuracy.*", 0.05
    ),
    "recipes/librispeech.py": Case(
        f"recipes/librispeech.py {_CORPUS}", "run/results/table.json:probes.*.phone.accuracy", 0.05
    ),
    "recipes/ablations.py": Case(
        f"recipes/ablations.py {_CORPUS} --studies count",
        "run/*/results/ablation.json:accuracy",
        0.05,
    ),
    "recipes/benchmark.py": Case(
        "recipes/benchmark.py shipped --speech {inputs}/speech --labels {labels} "
        "--tasks phones abx speakers verification --out {out} --device {device}",
        "scores/*.json:*.Phones, clean, %",
        0.02,
    ),
    "recipes/shipped_models.py": Case(
        "recipes/shipped_models.py --librispeech {inputs}/speech --out {out} --step-factor 0.0005 "
        "--wandb disabled --device {device}",
        "small-v5/results/train.json:loss",
        0.05,
    ),
    "recipes/transformer_context.py": Case(
        "recipes/transformer_context.py {inputs}/speech --out {out} --steps {steps} "
        "--device {device}",
        "run/results/train.json:loss",
        0.05,
    ),
    "recipes/mnist_ebm.py": Case(
        f"recipes/mnist_ebm.py --data {{inputs}}/digits {_RUN}",
        "run/pixelwise/results/ebm.json:test_bits_per_dim",
        0.05,
    ),
    "recipes/whole_image_energy.py": Case(
        "recipes/whole_image_energy.py --data {inputs}/digits --out {out}/run --steps {steps} "
        "--samples 1000 --json",
        "exact_log_z",
        0.1,
    ),
    "recipes/mutual_information.py": Case(
        "recipes/mutual_information.py --out {out}/bounds.png --json", "bounds.*", 0.05
    ),
}

REPEATED_COMMANDS = {
    "train": f"{_TRAIN} {_RUN}",
    "ctc": f"ctc {{inputs}}/speech {{head}} {_RUN}",
    "train-classifier": f"{_CLASSIFIER} {_RUN}",
    "ebm": f"{_EBM} {_RUN}",
}
"""Commands that run twice on the device, and must write identical weights."""

_TIMED_RUN = "--out {out}/run {timed_budget} --wandb disabled --device {device}"
_TIMED_TRAIN = f"train {{inputs}}/flac {_TIMED_RUN}"
_TIMED_PAPER = f"{_TIMED_TRAIN} --preset paper --batch-size {{paper_batch_size}}"

TIMED_COMMANDS = {
    "train --preset paper, fp32": f"{_TIMED_PAPER} --precision fp32",
    "train --preset paper": _TIMED_PAPER,
    "train, first stage": f"{_TIMED_TRAIN} --distil-share 0",
    "train, distillation": f"{_TIMED_TRAIN} --distil-share 1 --teacher shipped",
    "ctc": f"ctc {{inputs}}/speech {{head}} {_TIMED_RUN}",
}
"""Training commands whose steady-state throughput is reported."""
