"""The sections `probe`, `abx`, `verify` and `units`."""

import shutil
from collections.abc import Iterator

from inputs import write_random_features
from processes import Measurement, measure_api, measure_call, measure_command
from suite import NEW_PATH, Row, Suite

_LARGE_COPY_COUNT = 5
PHONE_ACCURACY_CASE = "phones, accuracy {accuracy:.2%}"


def create_probe_row(case: str, measurement: Measurement, baseline: Row | None = None) -> Row:
    """Return the row of a probe. `case` is a format string over the keys of its result."""
    case = (case + ", {train_frames:,} frames").format_map(measurement.result)
    return Row(case, measurement, measurement.result["train_frames"], "frames", baseline)


def measure_textbook_probe(case: str, *arguments: object) -> Row:
    """Return the row of `textbook.probe(*arguments)`. `case` is as in `create_probe_row`."""
    measurement = measure_call("textbook:probe", *arguments)
    measurement = measurement._replace(seconds=measurement.result["seconds"])
    return create_probe_row(f"textbook: {case}", measurement)


def benchmark_probe(suite: Suite) -> Iterator[Row]:
    """Yield rows for each kind of probe, and for scikit-learn on the same frames."""
    for copy_count in 1, _LARGE_COPY_COUNT:
        features, labels = suite.write_labelled_features(copy_count)
        options = {"target": "phone", "labels": labels, "device": suite.device}
        # With several copies, both splits contain the same speech, so accuracy is meaningless.
        case = PHONE_ACCURACY_CASE if copy_count == 1 else "phones"
        yield (baseline := measure_textbook_probe(case, features, labels))
        yield create_probe_row(case, measure_api("probe", features, **options), baseline)
        yield create_probe_row("phones", measure_command("probe", features, **options))
        measurement = measure_api("probe", features, hidden=256, **options)
        yield create_probe_row("phones, hidden layer of 256", measurement)
        options = {"target": "speaker", "device": suite.device}
        yield create_probe_row("speakers", measure_command("probe", features, **options))
        measurement = measure_api("probe", features, pooling="mean+std", **options)
        file_count = measurement.result["train_utterances"]
        yield Row(f"speakers, mean+std of {file_count:,} files", measurement, file_count, "files")


def benchmark_abx(suite: Suite) -> Iterator[Row]:
    """Yield rows for ABX at two sizes."""
    for copy_count in 1, _LARGE_COPY_COUNT:
        features, labels = suite.write_labelled_features(copy_count)
        for measure in measure_command, measure_api:
            measurement = measure("abx", features, labels=labels, device=suite.device)
            case = "{items:,} items of {speakers} speakers".format_map(measurement.result)
            yield Row(case, measurement, measurement.result["items"], "items")


def _measure_on_random_features(
    suite: Suite, command: str, sizes: tuple[int, int], **options: object
) -> Iterator[Row]:
    for file_count in sorted({max(40, suite.scale_count(size)) for size in sizes}):
        write_random_features(features := suite.create_path(), file_count)
        case = f"{file_count:,} files of 1 s"
        yield from suite.measure_both(case, file_count, "files", command, features, **options)
        shutil.rmtree(features)


def benchmark_verify(suite: Suite) -> Iterator[Row]:
    """Yield rows for speaker verification at two sizes."""
    return _measure_on_random_features(suite, "verify", (1000, 10_000))


def benchmark_units(suite: Suite) -> Iterator[Row]:
    """Yield rows for k-means units at two sizes."""
    return _measure_on_random_features(suite, "units", (400, 4000), out=NEW_PATH)
