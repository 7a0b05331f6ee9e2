"""The sections `train`, `ebm` and `report`. A training row is one step, including data loading."""

import math
from collections.abc import Callable, Iterator

import flops
import textbook
from inputs import IMAGE_SHAPE, CorpusSpec, write_digits
from processes import Measurement, measure_api, measure_command, measure_self_timed
from suite import Row, Suite

from cpc_audio.config import PRESETS, BatchConfig, Precision
from cpc_audio.energy.settings import EBM_PRESETS
from cpc_audio.frames import FRAME_RATE


def _get_batch_seconds(batch: BatchConfig) -> float:
    return batch.batch_size * batch.window_frames / FRAME_RATE


def benchmark_train(suite: Suite) -> Iterator[Row]:
    """Yield rows for each preset, stage and precision, then for other corpus shapes."""
    default_corpus = CorpusSpec(suite.scale_count(300), 12)

    def measure_row(
        measure: Callable[..., Measurement],
        preset: str,
        precision: Precision,
        corpus: CorpusSpec = default_corpus,
        baseline: Row | None = None,
        *,
        distil: bool = False,
    ) -> Row:
        config, user_audio = PRESETS[preset], suite.audio if corpus == default_corpus else None
        stage = {"distil_share": 1, "teacher": "shipped"} if distil else {"distil_share": 0}
        measurement = measure(
            "train", user_audio or suite.get_corpus(corpus), out=suite.create_path(),
            preset=preset, minutes=suite.scale * (3 if preset == "small" else 7) / 60,
            precision=precision, device=suite.device, wandb="disabled", **stage,
        )  # fmt: skip
        batch_seconds = _get_batch_seconds(config.batch)
        step_seconds = batch_seconds / measurement.result["audio_seconds_per_second"]
        peak_seconds = None
        if config.model.predictor == "linear" and not distil:
            peak_seconds = flops.count_training_flops(config) / suite.peak_flops[precision]
        audio_name = user_audio.name if user_audio else corpus
        case = f"{preset}{', distillation' * distil}, {precision}, {audio_name}"
        measurement = measurement._replace(seconds=step_seconds)
        return Row(case, measurement, batch_seconds, "audio s", baseline, peak_seconds)

    batch = PRESETS["paper"].batch
    baseline = Row(
        f"textbook: the paper's network with {textbook.NEGATIVE_COUNT} negatives",
        measure_self_timed(
            "textbook:time_paper_step", suite.device, batch.batch_size, suite.scale_count(5)
        ),
        _get_batch_seconds(batch),
        "audio s",
    )
    yield baseline
    default_precision = next(iter(suite.peak_flops))
    for precision in suite.peak_flops:
        yield measure_row(measure_command, "paper", precision, baseline=baseline)
    yield measure_row(measure_command, "modified", default_precision)
    for precision in suite.peak_flops:
        yield measure_row(measure_command, "small", precision)
    yield measure_row(measure_command, "small", default_precision, distil=True)
    for distil in False, True:
        yield measure_row(measure_command, "offline", default_precision, distil=distil)
    for corpus in (
        CorpusSpec(1, 60),
        CorpusSpec(suite.scale_count(3000), 3),
        CorpusSpec(suite.scale_count(300), 12, 44_100, "m4a"),
        CorpusSpec(1, max(60, suite.scale_count(7200)), 44_100),
    ):
        yield measure_row(measure_api, "small", default_precision, corpus)


def benchmark_ebm(suite: Suite) -> Iterator[Row]:
    """Yield rows for the tutorial model, its textbook baseline and the default model."""
    write_digits(digits := suite.create_path(), 60_000, max(2, suite.scale_count(200)))
    options = {"data": digits, "device": suite.device, "wandb": "disabled"}

    batch_size, step_count = EBM_PRESETS["tutorial"].batch.batch_size, suite.scale_count(1000)
    arguments = suite.device, math.prod(IMAGE_SHAPE), step_count
    step = measure_self_timed("textbook:time_tutorial_step", *arguments)
    yield (baseline := Row("textbook: the tutorial", step, batch_size, "images"))
    run = measure_api("ebm", suite.create_path(), preset="tutorial", steps=step_count, **options)
    step = run._replace(seconds=batch_size / run.result["images_per_second"])
    yield Row("tutorial", step, batch_size, "images", baseline)

    batch_size = EBM_PRESETS["pixelwise"].batch.batch_size
    for precision in suite.peak_flops:
        budget = {"minutes": suite.scale * 3 / 60, "precision": precision}
        run = measure_command("ebm", out=suite.create_path(), **budget, **options)
        step = run._replace(seconds=batch_size / run.result["pixels_per_second"])
        yield Row(f"pixelwise, {precision}", step, batch_size, "pixels")
    for method in "sample", "log_prob":
        for image_count in sorted({1, suite.scale_count(100)}):
            measurement = measure_self_timed(
                "calls:time_energy_method", run.result["model"], method, image_count
            )
            yield Row(f"{method}, {image_count} images", measurement, image_count, "images")


def benchmark_report(suite: Suite) -> Iterator[Row]:
    """Yield rows for the report of a short run, and for `demo`, which runs the whole pipeline."""
    options = {"device": suite.device, "wandb": "disabled"}
    measure_api("train", suite.speech, run := suite.create_path(), steps=2, **options)
    yield from suite.measure_both("report of one run", 1, "", "report", run)
    step_count = 2 + suite.scale_count(98)
    demo = measure_command("demo", out=suite.create_path(), steps=step_count, **options)
    yield Row(f"demo, {step_count} steps", demo)
