"""End-to-end tests on a synthetic language in which each letter is a tone of known duration."""

import json
import shutil
import sys
from dataclasses import replace
from types import SimpleNamespace

import jiwer
import numpy as np
import pytest
import soundfile
import torch
from conftest import TINY
from workload import reduce_workload

from cpc_audio import CPC, ctc, load_model, load_recogniser, transcribe
from cpc_audio.config import Config
from cpc_audio.corpus.index import index_corpus
from cpc_audio.data.windows import UnreadableFiles
from cpc_audio.errors import UserError
from cpc_audio.labels.textgrids import format_textgrid, read_textgrid
from cpc_audio.models.loading import LATEST_MODELS
from cpc_audio.recognition import aligner, utterances
from cpc_audio.recognition.batches import BatchSampler
from cpc_audio.recognition.settings import CTC_PRESETS
from cpc_audio.recognition.task import CTCTask

SAMPLE_RATE, LETTER_SECONDS = 16_000, 0.09
FREQUENCIES = {"é": 400, "ж": 900, "ω": 1800, "a": 3200, " ": 0}
SMALL_RUN = {
    "wandb": "disabled",
    "device": "cpu",
    "batch_seconds": 3.0,
    "head_width": 16,
    "head_blocks": 1,
}
NETWORK = Config().replace_settings(**TINY).model


def synthesise_text(text, seed=0):
    times = np.arange(round(LETTER_SECONDS * SAMPLE_RATE)) / SAMPLE_RATE
    tones = np.concatenate([np.sin(2 * np.pi * FREQUENCIES[letter] * times) for letter in text])
    return (0.3 * tones + np.random.default_rng(seed).normal(0, 0.01, len(tones))).astype("f4")


def write_corpus(directory, utterance_count, seed):
    rng, texts = np.random.default_rng(seed), {}
    directory.mkdir()
    for index in range(utterance_count):
        words = ["".join(rng.permutation(list("éжωa"))[: rng.integers(2, 5)]) for _ in range(3)]
        texts[f"u{index}"] = text = " ".join(words)
        soundfile.write(directory / f"u{index}.wav", synthesise_text(text, [seed, index]), 16_000)
        (directory / f"u{index}.txt").write_text(text.capitalize() + "!", "utf-8")
    return texts


def write_table(path, *rows):
    path.write_text("\n".join(",".join(map(str, row)) for row in rows), "utf-8")
    return path


def assert_word_times(intervals, letter_spans):
    expected = LETTER_SECONDS * np.array(letter_spans)
    np.testing.assert_allclose(intervals, expected, rtol=0, atol=LETTER_SECONDS + 0.01)


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    directory = tmp_path_factory.mktemp("tones")
    train, test, run, network = (directory / name for name in ("train", "test", "run", "network"))
    training_texts, texts = write_corpus(train, 16, seed=1), write_corpus(test, 4, seed=2)
    CPC(NETWORK).save(network)
    settings = {"steps": 120, "learning_rate": 0.02, "equaliser_db": 0, "speed_change": 0.05}
    result = ctc(train, run, test=test, model="logmel", **settings, **SMALL_RUN)
    paths = {"train": train, "test": test, "run": run, "network": network}
    return SimpleNamespace(**paths, training_texts=training_texts, texts=texts, result=result)


@pytest.fixture
def workspace(trained, tmp_path, monkeypatch):
    """Modifiable copies of the corpora, and a function that trains briefly on them."""
    reduce_workload(monkeypatch, "cpc_audio.recognition.")
    train, test = (shutil.copytree(p, tmp_path / p.name) for p in (trained.train, trained.test))

    def run_ctc(**options):
        options = {"test": test, "model": trained.network, "steps": 2} | SMALL_RUN | options
        return ctc(train, tmp_path / "run", **options)

    return SimpleNamespace(train=train, test=test, run=tmp_path / "run", run_ctc=run_ctc)


@pytest.mark.parametrize("greedy", [False, True])
def test_recogniser_learns_words_and_their_times(trained, greedy):
    assert trained.result["greedy_" * greedy + "character_error_rate"] < 0.1
    recogniser, samples = load_recogniser(trained.run), synthesise_text("éж ωaé жω aж")
    words = recogniser.words(samples, greedy=greedy)
    assert [word.text for word in words] == ["éж", "ωaé", "жω", "aж"]
    assert_word_times([word[1:] for word in words], [[0, 2], [3, 6], [7, 9], [10, 12]])
    assert all((0.5 if greedy else 0.2) < word.confidence <= 1 for word in words)
    assert recogniser.transcribe(samples[:100], greedy=greedy) == ""

    stream, samples = recogniser.stream(greedy=greedy), np.tile(samples, 4)
    for size in 700, 5000:
        chunks = np.split(samples, range(size, len(samples), size))
        early_words = [word for chunk in chunks for word in stream.push(chunk)]
        assert len(early_words) >= 7
        assert early_words + stream.flush() == recogniser.words(samples, greedy=greedy)


def test_reported_rates_describe_transcribe_output(trained, workspace, tmp_path, cli):
    (text_path := tmp_path / "text").write_text(f"{trained.texts['u0'].upper()}.\naж", "utf-8")
    result = workspace.run_ctc(language_model=text_path, steps=8)
    assert result["test_sentences_in_language_model"] == 1
    assert trained.result["test_sentences_in_language_model"] == 0
    weights_path = shutil.move(workspace.run / "model.safetensors", tmp_path / "moved")
    text_path.unlink()
    rows = [json.loads(line) for line in (workspace.run / "test.jsonl").read_bytes().splitlines()]
    references = list(trained.texts.values())
    assert [row["reference"] for row in rows] == references
    for prefix, key, flags in ("", "transcript", []), ("greedy_", "greedy", ["--greedy"]):
        output = cli("transcribe", workspace.test, "--model", weights_path, "--json", *flags).json()
        hypotheses = list(output["transcripts"].values())
        assert [row[key] for row in rows] == hypotheses
        assert result[f"{prefix}character_error_rate"] == jiwer.cer(references, hypotheses) > 0
        assert result[f"{prefix}word_error_rate"] == jiwer.wer(references, hypotheses)
    assert any(row["transcript"] != row["greedy"] for row in rows)
    assert "aж" in load_recogniser(weights_path).language_model.words.vocabulary


def test_tuning_model_has_not_seen_held_out_transcript(trained, workspace, tmp_path, monkeypatch):
    def tune_weights(model, scores, references, output_rate):
        calls.append((model.words.vocabulary, references))
        return replace(model.weights, weight=0.125)

    texts, calls = [f"{index:04b}".translate({48: "a", 49: "ж"}) for index in range(16)], []
    for index, text in enumerate(texts):
        (workspace.train / f"u{index}.txt").write_text(f"{text} é", "utf-8")
    (tmp_path / "text").write_text("".join(f"{text} é\n" for text in texts), "utf-8")
    monkeypatch.setattr(sys.modules[ctc.__module__], "tune_weights", tune_weights)
    workspace.run_ctc(language_model=tmp_path / "text", test=None)
    ((vocabulary, (reference,)),) = calls
    assert set(texts) - set(vocabulary) == {reference.split()[0]}
    assert load_recogniser(workspace.run).language_model.weights.weight == 0.125


def test_transcribe_language_model_resolves_ambiguous_letter(trained, tmp_path):
    samples = (synthesise_text("жé ωжéa") + synthesise_text("жé aжéa")) / 2
    soundfile.write(audio_path := tmp_path / "mixture.wav", samples, SAMPLE_RATE)
    recogniser = load_recogniser(trained.run)
    weights = replace(recogniser.language_model.weights, weight=1.5, symbol_bonus=2.0)
    recogniser.language_model = replace(recogniser.language_model, weights=weights)
    for text in "жé ωжéa", "жé aжéa":
        lines = (" ".join([text] * count) for count in range(1, 9))
        (tmp_path / "text").write_text("\n".join(lines), "utf-8")
        result = transcribe(audio_path, recogniser, language_model=tmp_path / "text")
        assert result["transcripts"] == {"mixture": text}


def test_frozen_probe_is_one_layer_and_stays_greedy(trained, tmp_path, cli):
    flags = ["--frozen", "--layer", "encoder", "--steps", 8, "--wandb", "disabled", "--json"]
    command = ["ctc", trained.train, "--test", trained.test, "--model", trained.network, *flags]
    assert cli(*command, "--out", tmp_path, "--language-model", "text").status == 2
    result = cli(*command, "--out", tmp_path, "--batch-seconds", 4).json()
    recogniser = load_recogniser(tmp_path)
    assert recogniser.model.fingerprint() == CPC(NETWORK).fingerprint()
    assert [name for name, _ in recogniser.head.named_parameters()] == ["last.weight", "last.bias"]
    assert (recogniser.language_model, recogniser.layer) == (None, "encoder")
    assert result["character_error_rate"] == result["greedy_character_error_rate"]


def test_frozen_probe_reads_wav2vec2_layer(workspace, tmp_path):
    from models.test_wav2vec2 import save_checkpoint

    save_checkpoint(checkpoint := tmp_path / "wav2vec2")
    with pytest.raises(UserError, match="Add --frozen"):
        workspace.run_ctc(model=checkpoint)
    workspace.run_ctc(model=checkpoint, frozen=True, layer=1)
    samples = synthesise_text("éж a")
    expected = load_model(checkpoint).extract(samples, layer=1)
    shutil.rmtree(checkpoint)
    recogniser = load_recogniser(workspace.run)
    actual = recogniser.model.extract(samples, layer=recogniser.layer)
    np.testing.assert_allclose(actual, expected, atol=1e-6)
    assert recogniser.output_rate == 50
    assert len(recogniser.log_probabilities(samples)) == len(expected)


def test_recogniser_keeps_sample_rate_of_its_model(trained, workspace, tmp_path):
    CPC(replace(NETWORK, sample_rate=8000)).save(tmp_path / "narrowband")
    workspace.run_ctc(model=tmp_path / "narrowband", frozen=True, test=None)
    recogniser, samples = load_recogniser(workspace.run), synthesise_text("éж a" * 5)
    assert recogniser.output_rate == 50
    assert recogniser.log_probabilities(samples, SAMPLE_RATE).shape == (90, 6)
    recogniser.head.last.bias.data[recogniser.symbols.index("a")] = 100
    soundfile.write(tmp_path / "clip.wav", samples, SAMPLE_RATE)
    (word,) = transcribe(tmp_path / "clip.wav", recogniser)["words"]["clip"]
    assert word == {"text": "a", "start": 0, "end": 1.8, "confidence": 1}


def test_resume_is_exact_and_independent_of_test_set(workspace):
    # An epoch is one step, so feature noise is active. Step 3 does not update the model.
    first = workspace.run_ctc(steps=5, checkpoint_every=3, batch_seconds=20, test=None)
    expected = load_recogniser(workspace.run)
    assert expected.model.fingerprint() != CPC(NETWORK).fingerprint()
    (workspace.run / "checkpoints" / "step-000000005.safetensors").unlink()
    result = ctc(workspace.train, workspace.run, test=workspace.test, resume=True)
    assert load_recogniser(workspace.run).fingerprint() == expected.fingerprint()
    assert result["language_model_weights"] == first["language_model_weights"]
    assert result["test_utterances"] == 4


@pytest.mark.parametrize("changed_key", ["transcripts", "corpus_identity"])
def test_resume_rejects_changed_row(workspace, changed_key):
    workspace.run_ctc(model="mfcc", frozen=True, test=None)
    if changed_key == "transcripts":
        (workspace.train / "u3.txt").write_text("a")
    else:
        samples, _ = soundfile.read(path := workspace.train / "u3.wav")
        soundfile.write(path, samples[::-1], SAMPLE_RATE)
    with pytest.raises(UserError, match=changed_key):
        ctc(workspace.train, workspace.run, resume=True)


def test_frozen_probe_resumes_exactly_and_keeps_test_set(workspace, monkeypatch):
    # Otherwise fitting the standardisation would fill the feature cache before the first step.
    monkeypatch.setattr("cpc_audio.recognition.task._STANDARDISATION_FRAMES", 1)
    options = {"batch_seconds": 1.5, "speed_change": 0.5, "precision": "fp32", "steps": 24}
    first = workspace.run_ctc(model=None, frozen=True, checkpoint_every=14, **options)
    expected = load_recogniser(workspace.run).fingerprint()
    (workspace.run / "checkpoints" / "step-000000024.safetensors").unlink()
    resumed = ctc(workspace.train, workspace.run, resume=True)
    assert resumed["word_error_rate"] == first["word_error_rate"]
    assert load_recogniser(workspace.run).fingerprint() == expected
    config = json.loads((workspace.run / "config.json").read_text())
    assert config["init_from"] == LATEST_MODELS["shipped"]


def test_config_file_is_equivalent_to_flags(workspace, tmp_path):
    (path := tmp_path / "a.toml").write_text(f"model = 'untrained'\ntest = '{workspace.test}'")
    assert (
        workspace.run_ctc(model=None, test=None, config=path, frozen=True)["test_utterances"] == 4
    )
    config = json.loads((workspace.run / "config.json").read_text())
    assert (config["init_from"], config["model"]["model_rate"]) == ("untrained", 0.5)


def test_from_scratch_reinitialises_weights(workspace):
    workspace.run_ctc(from_scratch=True, frozen=True, seed=5)
    assert load_recogniser(workspace.run).model.fingerprint() == CPC(NETWORK, 5).fingerprint()
    assert ctc(workspace.train, workspace.run, resume=True, steps=3)["steps"] == 3


def test_bidirectional_model_trains_on_two_cores_and_cannot_stream(workspace, tmp_path):
    speaker_settings = {"context_width": 32, "speaker_width": 8, "speaker_projection_dims": 2}
    network = CPC(replace(NETWORK, directions=2, readout_width=8, **speaker_settings))
    network.save(path := tmp_path / "bidirectional")
    thread_count = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        recogniser = load_recogniser(workspace.run_ctc(model=path, test=None)["model"])
    finally:
        torch.set_num_threads(thread_count)
    before, after = (model.backward_context.network for model in (network, recogniser.model))
    assert not torch.equal(before.weight_hh_l0, after.weight_hh_l0)
    ignored_dims = (recogniser.head.scale == 0).nonzero().flatten().tolist()
    assert ignored_dims == list(range(network.dims()))[-network.config.speaker_dims :]
    with pytest.raises(UserError, match="cannot run live"):
        recogniser.stream()


@pytest.mark.parametrize("shard_count", [1, 2, 3])
def test_epoch_contains_each_utterance_once(trained, shard_count):
    corpus, config = (
        index_corpus(trained.train),
        CTC_PRESETS["default"].replace_settings(batch_seconds=3.0),
    )
    split = utterances.split_utterances(corpus, None, config.model, model := CPC(NETWORK))
    training = split.training[:12]
    sampler = BatchSampler(training, split.alphabet, model, config, UnreadableFiles(corpus))
    seconds = sum(utterance.recording.length for utterance in training) / SAMPLE_RATE
    step_count = round(seconds / sampler.get_seconds_per_step(shard_count))
    indices = [
        sampler.load_batch(step, shard_index, shard_count).corpus_indices
        for step, shard_index in np.ndindex(step_count, shard_count)
    ]
    assert step_count > 1
    assert sorted(torch.cat(indices).tolist()) == [utterance.corpus_index for utterance in training]


@pytest.mark.parametrize("stride", [3, 5])
def test_model_has_gradients_once_per_interval(trained, monkeypatch, stride):
    reduce_workload(monkeypatch, "cpc_audio.recognition.")
    corpus, model = index_corpus(trained.train), CPC(NETWORK)
    settings = {"model_interval": 3, "stride": stride, "batch_seconds": 2.0, "head_blocks": 1}
    config = CTC_PRESETS["default"].replace_settings(**settings)
    split = utterances.split_utterances(corpus, None, config.model, model)
    task = CTCTask(model, "context", split, config, torch.float32, UnreadableFiles(corpus))
    for step in 0, 1, 2, 3, 12:
        task.module.zero_grad()
        task.loss_and_metrics(task.transform_batch(task.batch(step)))["loss"].backward()
        assert task.module.latest.head.first.weight.grad.any()
        assert (model.encoder.layers[0].weight.grad is not None) == (step % 3 == 0)


def test_phone_recogniser_reports_phone_error_rate(workspace):
    for path in [*workspace.train.glob("*.txt"), *workspace.test.glob("*.txt")]:
        path.write_text("SH sh a:")
    result = workspace.run_ctc(symbols="phones")
    assert {"phone_error_rate_interval", "greedy_phone_error_rate"} <= set(result)
    assert "character_error_rate" not in result
    assert load_recogniser(result["model"]).symbols == ["", "SH", "a:", "sh"]


def test_invalid_training_utterances_are_reported_and_counted(workspace, capsys, monkeypatch):
    (workspace.train / "u0.txt").unlink()
    (workspace.train / "u1.txt").write_text("...")
    (workspace.train / "u2.txt").write_text("a" * 30)
    shutil.copy(workspace.test / "u0.wav", workspace.train / "u3.wav")  # with another transcript
    soundfile.write(workspace.train / "u4.wav", synthesise_text("a" * 40), SAMPLE_RATE)
    monkeypatch.setattr(utterances, "MAX_UTTERANCE_SECONDS", 3)
    result = workspace.run_ctc()
    counts = [result[key] for key in ("without_text", "too_short", "in_test", "too_long")]
    assert counts == [2, 1, 1, 1]
    assert result["training_utterances"] + result["held_out_utterances"] == 11
    stderr = capsys.readouterr().err
    assert all(f"u{index}.wav" in stderr for index in range(5))


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("u1.txt", None, "missing or empty"),
        ("u1.txt", " \n", "missing or empty"),
        ("u1.wav", "not audio", "cannot be read"),
    ],
)
def test_invalid_test_utterance_fails_before_training(workspace, name, content, cause):
    (workspace.test / name).unlink()
    if content:
        (workspace.test / name).write_text(content)
    with pytest.raises(UserError, match=rf"(?s){cause}.*u1\.wav"):
        workspace.run_ctc()
    assert not workspace.run.exists()


def test_unseen_symbol_counts_as_error(trained, workspace, capsys):
    (workspace.test / "u0.txt").write_text(trained.texts["u0"] + "zz", "utf-8")
    shutil.copytree(trained.run, workspace.run)
    result = ctc(workspace.train, workspace.run, test=workspace.test, resume=True)
    assert result["unseen_symbols"] == {"z": 2}
    assert result["character_error_rate"] > trained.result["character_error_rate"]
    assert "'z' x2" in capsys.readouterr().err


@pytest.mark.parametrize("test_name", ["test", "Test", "eval"])
def test_stated_splits_are_respected(trained, tmp_path, test_name):
    splits = ["train", "train", "dev", test_name]
    rows = [(trained.test / f"u{i}.wav", trained.texts[f"u{i}"], splits[i]) for i in range(4)]
    table = write_table(tmp_path / "all.csv", ("path", "text", "split"), *rows)
    result = ctc(table, tmp_path / "run", test=table, model="mfcc", steps=1, **SMALL_RUN)
    counts = [result[f"{split}_utterances"] for split in ("training", "held_out", "test")]
    assert (counts, result["in_test"], result["tested_on_training"]) == ([2, 1, 1], 1, False)


def test_ctc_reads_segments_from_textgrid_tier(trained, tmp_path):
    (directory := tmp_path / "field").mkdir()
    soundfile.write(directory / "story.wav", synthesise_text("éж ωa жω a"), SAMPLE_RATE)
    tiers = {"speech": [(0, 0.18, "éж"), (0.27, 0.45, "ωa"), (0.54, 0.9, "жω a")], "notes": []}
    (directory / "story.TextGrid").write_text(format_textgrid(tiers, 0.9), "utf-8")
    result = ctc(directory, tmp_path / "run", tier="speech", model="mfcc", steps=1, **SMALL_RUN)
    assert (result["training_utterances"], result["held_out_utterances"]) == (2, 1)
    with pytest.raises(UserError, match="would overwrite"):
        transcribe(directory / "story.wav", trained.run, out=directory, format="textgrid")


def test_transcribe_writes_segments_at_their_times_in_the_file(trained, tmp_path, cli):
    samples = np.repeat(synthesise_text("aж        éж ωaé    "), 2)
    soundfile.write(tmp_path / "talk.wav", samples, 2 * SAMPLE_RATE)
    rows = ("path", "start", "end"), ("talk.wav", 0.9, 1.44), ("talk.wav", 0, 0.18)
    table, out = write_table(tmp_path / "segments.csv", *rows), tmp_path / "out"
    flags = ["--out", out, "--format", "TextGrid", "--format", "srt"]
    assert cli("transcribe", table, "--model", trained.run, *flags).status == 0
    duration, (tier,) = read_textgrid(out / "talk.TextGrid")
    words = [interval for interval in tier.intervals if interval.text]
    assert (duration, [word.text for word in words]) == (1.8, ["aж", "éж", "ωaé"])
    assert_word_times([word[:2] for word in words], [[0, 2], [10, 12], [13, 16]])
    assert (out / "talk.srt").read_text("utf-8").splitlines()[2::4] == ["aж", "éж ωaé"]
    (out / "one.vtt").write_text("corrected")
    transcribe(tmp_path / "talk.wav", trained.run, out=out / "one.vtt")
    assert [path.read_text() for path in out.glob(".replaced/one.vtt.*")] == ["corrected"]
    assert (out / "one.vtt").read_text("utf-8").startswith("WEBVTT\n\n1\n00:00:00.0")
    assert (
        cli("transcribe", trained.test, "--model", trained.run, "--out", out / "a.srt").status == 2
    )


def test_transcribe_skips_unreadable_file_and_rejects_other_models(
    trained, workspace, tiny_run, cli
):
    (workspace.test / "u1.wav").write_text("not audio")
    result = cli("transcribe", workspace.test, "--model", trained.run)
    assert [line.split("\t")[0] for line in result.out.splitlines()] == ["u0", "u2", "u3"]
    assert "u1.wav" in result.err
    result = cli("transcribe", workspace.test / "u0.wav", "--model", trained.run, "--times")
    assert [line.split("\t")[3] for line in result.out.splitlines()] == trained.texts["u0"].split()
    assert cli("transcribe", workspace.test / "u1.wav", "--model", trained.run).status == 2
    for model in trained.network, "shipped":
        result = cli("transcribe", workspace.test, "--model", model)
        assert (result.status, "recogniser" in result.err) == (2, True)
    assert f"ctc --model {tiny_run}" in cli("transcribe", workspace.test, "--model", tiny_run).err


def test_aligner_finds_words_with_unknown_letter(trained, monkeypatch):
    try:
        model = aligner.Aligner(trained.run)
    except UserError as error:
        assert "needs torchaudio" in str(error)
        pytest.skip(str(error))
    samples = synthesise_text("éж ωaé      жω")
    tiers = model.align([samples], len(samples), model.split_words("Éж, ωxé жω."))
    assert [interval.text for interval in tiers["words"]] == ["éж", "ωxé", "жω"]
    assert "".join(interval.text for interval in tiers["characters"]) == "éжωxéжω"
    assert_word_times([interval[:2] for interval in tiers["words"]], [[0, 2], [3, 6], [12, 14]])
    assert all(interval.start < interval.stop for interval in tiers["characters"])
    assert model.align([samples], len(samples), ["éж"] * 20) is None
    monkeypatch.setattr(aligner, "MAX_TRELLIS_SIZE", 10)
    with pytest.raises(UserError, match="size limit"):
        model.align([samples], len(samples), ["éж"])


def test_aligner_reports_torchaudio_import_failure(trained, monkeypatch):
    monkeypatch.setitem(sys.modules, "torchaudio.functional", None)
    with pytest.raises(UserError, match="needs torchaudio"):
        aligner.Aligner(trained.run)
