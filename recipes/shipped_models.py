"""Rebuild `small-v5` and `offline-v3`. Rerun the command with the same --out to resume.

    python recipes/shipped_models.py --librispeech DIRECTORY... --other DIRECTORY...

docs/reference/model.md names the corpora. Each model continues from its predecessor.
"""

from pathlib import Path
from typing import Any

from shipped_corpus import write_corpus

import cpc_audio
from cpc_audio.cli.parser import Parser

COMMON_SETTINGS: dict[str, Any] = {
    "teacher": "offline-v2",
    "distil_share": 1.0,
    "harsh_share": 0.9,
    "speaker_projection_dims": 24,
    "batch_size": 32,
    "learning_rate": 2.5e-3,
    "decay_share": 0.8,
}
MODEL_SETTINGS: dict[str, dict[str, Any]] = {
    "small-v5": {"init_from": "small-v4", "steps": 4200, "speaker_share": 0.2},
    "offline-v3": {
        "init_from": "offline-v2",
        "steps": 3000,
        "speaker_share": 0.28,
        "speaker_width": 256,
    },
}


def main() -> None:
    parser = Parser(description=__doc__)
    add = parser.add_argument
    add("--librispeech", type=Path, nargs="+", required=True, help="LibriSpeech directories")
    add("--other", type=Path, nargs="*", default=[], help="directories of any other speech")
    add("--models", nargs="+", choices=list(MODEL_SETTINGS), help="models to build (default: all)")
    add("--out", type=Path, default="runs/shipped", help="output directory (runs/shipped)")
    add("--step-factor", type=float, default=1.0, help="multiplies each run's steps (default: 1)")
    add("--wandb", help="Weights & Biases mode: auto (default), online, offline or disabled")
    add("--device", default="auto", help="cpu, cuda or mps (default: cuda if available)")
    options = parser.parse_args()
    table = write_corpus(options.librispeech, options.other, options.out / "corpus")
    for name in options.models or MODEL_SETTINGS:
        settings = COMMON_SETTINGS | MODEL_SETTINGS[name]
        settings["steps"] = max(1, round(options.step_factor * settings["steps"]))
        result = cpc_audio.train(
            table, options.out / name, resume=True, wandb=options.wandb, device=options.device,
            **settings,
        )  # fmt: skip
        print(f"Wrote {name} to {result['model']}.")


if __name__ == "__main__":
    with cpc_audio.reported():
        main()
