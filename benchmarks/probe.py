"""Compare the linear probe with scikit-learn on the same frames, then run it on ten times as many.

It needs more than 500,000 labelled frames. The remaining frames form the test split.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path

import numpy as np
from evaluation import PHONE_ACCURACY_CASE, create_probe_row, measure_textbook_probe
from processes import measure_api
from suite import format_heading

from cpc_audio.evaluation.feature_set import FeatureSet
from cpc_audio.evaluation.probe.splits import split_dataset
from cpc_audio.labels.label_files import UNLABELLED

TRAIN_FRAME_COUNT = 500_000

type Split = dict[Path, np.ndarray]
"""The frame labels of each feature file."""


def sample_splits(features: Path, labels: Path) -> tuple[Split, Split]:
    """Return a training split with `TRAIN_FRAME_COUNT` labelled frames, and a test split."""
    dataset = split_dataset(FeatureSet.open(features), "phone", labels)
    files, frame_count = [*dataset.training, *dataset.test], 0
    train: Split = {}
    test: Split = {}
    for index in np.random.default_rng(0).permutation(len(files)):
        file = files[index]
        (train if frame_count < TRAIN_FRAME_COUNT else test)[features / file.name] = file.labels
        frame_count += int(np.count_nonzero(file.labels != UNLABELLED))
    if not test:
        sys.exit(f"{features} has {frame_count:,} labelled frames, which leaves none for testing.")
    return train, test


def write_dataset(train: Split, test: Split, directory: Path, copy_count: int) -> None:
    """Write the labelled frames, labels.txt and test.txt, with `copy_count` links of `train`."""
    label_lines: list[str] = []
    test_names: list[str] = []
    for path, labels in (train | test).items():
        names = [f"{len(label_lines)}_{copy}" for copy in range(1 if path in test else copy_count)]
        is_labelled = labels != UNLABELLED
        np.save(directory / names[0], np.load(path)[is_labelled])
        for name in names[1:]:
            os.link(directory / f"{names[0]}.npy", directory / f"{name}.npy")
        label_lines += [f"{name} {' '.join(map(str, labels[is_labelled]))}" for name in names]
        test_names += names if path in test else []
    (directory / "labels.txt").write_text("\n".join(label_lines))
    (directory / "test.txt").write_text("\n".join(test_names))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("features", type=Path, help="a features directory")
    parser.add_argument("labels", type=Path, help="its TextGrids or frame labels")
    options = parser.parse_args()
    train, test = sample_splits(options.features, options.labels)
    print(format_heading("PROBE"))
    for copy_count in 1, 10:
        with tempfile.TemporaryDirectory() as directory:
            write_dataset(train, test, Path(directory), copy_count)
            labels, test_list = Path(directory, "labels.txt"), Path(directory, "test.txt")
            baseline = None
            if copy_count == 1:
                baseline = measure_textbook_probe(PHONE_ACCURACY_CASE, directory, labels, test_list)
                print(baseline, flush=True)
            run = measure_api(
                "probe", directory, "phone", labels, test_list=test_list, device="cpu"
            )
            print(create_probe_row(PHONE_ACCURACY_CASE, run, baseline), flush=True)


if __name__ == "__main__":
    main()
