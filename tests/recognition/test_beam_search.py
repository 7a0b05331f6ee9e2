"""Decoders, error rates and subtitles, on synthetic log-probabilities."""

import itertools
import math
from collections import defaultdict
from dataclasses import replace

import jiwer
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from cpc_audio.recognition.decoding import (
    BeamDecoder,
    GreedyDecoder,
    TransitionCache,
    Word,
    join_words,
)
from cpc_audio.recognition.language_data import LanguageData
from cpc_audio.recognition.language_model import LanguageModelWeights
from cpc_audio.recognition.scoring import compute_error_rates, decode_all, tune_weights
from cpc_audio.recognition.subtitles import TimedTranscript, format_transcripts
from cpc_audio.recognition.text import Alphabet

OUTPUT_RATE = 100 / 3


def create_language_model(transcripts, kind="characters"):
    return LanguageData(None, Alphabet.from_transcripts(transcripts, kind)).build_model(transcripts)


def create_scores(path, alphabet, noise=0.0, margin=8.0):
    """Return log-probabilities with one output per character of `path`, where _ is the blank."""
    labels = [alphabet.classes.get(symbol, 0) for symbol in path]
    logits = margin * np.eye(len(alphabet.symbols) + 1)[labels]
    logits += np.random.default_rng(0).normal(0, noise, logits.shape)
    return (logits - np.logaddexp.reduce(logits, 1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    ("transcripts", "kind"),
    [
        (["ab a", "b ba"], "characters"),
        (["你好吗", "好好"], "characters"),
        (["SH a", "t a"], "phones"),
    ],
)
def test_unpruned_search_equals_sum_over_all_paths(transcripts, kind, seed):
    model = create_language_model(transcripts, kind)
    probabilities = np.random.default_rng(seed).dirichlet(np.ones(4), 6)
    expected, space = defaultdict(float), chr(model.space or 0)
    for path in itertools.product(range(4), repeat=6):
        labels = "".join(chr(label) for label, _ in itertools.groupby(path) if label)
        expected[space.join(filter(None, labels.split(space)))] += probabilities[
            range(6), path
        ].prod()
    for transcript in expected:
        state = model.initial_state
        for label in map(ord, transcript):
            score, state = model.score(state, label)
            expected[transcript] *= math.exp(score)
        expected[transcript] *= math.exp(model.score_end(state))

    decoder = BeamDecoder(TransitionCache(model), 3, 100, pruning=None)
    decoder.push(np.log(probabilities))
    actual = decoder.score_transcripts()
    scale = sum(expected.values()) / sum(actual.values())
    actual = {transcript: score * scale for transcript, score in actual.items() if score}
    assert actual == pytest.approx(expected, rel=1e-9, abs=0)
    symbols = [model.alphabet.symbols[ord(label) - 1] for label in max(expected, key=expected.get)]
    words = decoder.flush(np.empty((0, 4)), 18)
    assert join_words(words) == (" " * (kind == "phones")).join(symbols)


def test_beam_search_corrects_ambiguous_word_and_keeps_unknown_word():
    model = create_language_model(["the cat sat", "the hat", "a cat"])
    scores = create_scores("t_hhe_ c_e_t_ s_h_e_e_t", model.alphabet)
    scores[9, [model.alphabet.classes[letter] for letter in "ea"]] = np.log([0.6, 0.4])
    assert decode_all([scores], model.alphabet, None, OUTPUT_RATE) == ["the cet sheet"]
    words = BeamDecoder(TransitionCache(model), 3, 100).flush(scores, 68)
    assert words == [("the", 0, 0.15), ("cat", 0.21, 0.36), ("sheet", 0.42, 0.68)]
    greedy_words = GreedyDecoder(model.alphabet, 3, 100).flush(scores, 68)
    confidences = [word.confidence for word in greedy_words]
    assert confidences == pytest.approx([1, 0.6 ** (1 / 3), 1], abs=0.01)

    state, terms = model.initial_state, []
    for label in model.alphabet.encode("the cat sheet "):
        term, state = model.score(state, label)
        terms.append(term)
    means = np.array(
        [np.mean(terms[:4]), np.mean(terms[4:8]) + np.log(0.4) / 4, np.mean(terms[8:])]
    )
    expected = 1 / (1 + np.exp(-2 * means))
    assert [word.confidence for word in words] == pytest.approx(expected, abs=0.01)
    assert words[2].confidence < 0.5 < words[0].confidence  # equal acoustics, but an unknown word


@pytest.mark.parametrize("sentence", ["ab ba abb", "你好吗好"])
def test_beam_search_has_bounded_delay_and_ignores_chunk_size(sentence):
    model = create_language_model([sentence])
    speech = "__".join(((sentence + " " * (" " in sentence)) * 20).strip())
    scores = create_scores(speech + "_" * 200 + speech, model.alphabet, noise=1.5, margin=7)
    expected = BeamDecoder(TransitionCache(model), 3, 100).flush(scores, 3 * len(scores))
    decoder, actual = BeamDecoder(TransitionCache(model), 3, 100), []
    for index in range(len(scores)):
        actual += (words := decoder.push(scores[index : index + 1]))
        assert all(index / OUTPUT_RATE - word.end < 3 for word in words)
    assert all(word.end > len(scores) / OUTPUT_RATE - 3 for word in expected[len(actual) :])
    assert actual + decoder.flush(scores[:0], 3 * len(scores)) == expected
    assert all(left.start < left.end <= right.start for left, right in itertools.pairwise(expected))
    assert max(word.end - word.start for word in expected) < 2.5
    reference = (" " * (" " in sentence)).join([sentence] * 40)
    assert jiwer.cer(reference, join_words(expected)) < 0.05


def test_tuning_lowers_weight_of_misleading_language_model():
    model = create_language_model(["abc abc", "abc"])
    references = ["cba bac", "ca cb acb", "b ba"]
    scores = [create_scores("_".join(text), model.alphabet, margin=3) for text in references]
    weights = tune_weights(model, scores, references, OUTPUT_RATE)
    before, after = (
        jiwer.cer(references, decode_all(scores, model.alphabet, candidate, OUTPUT_RATE))
        for candidate in (model, replace(model, weights=weights))
    )
    assert weights.weight < LanguageModelWeights().weight
    assert after < before / 2


def decode_greedily(kind, symbols):
    decoder = GreedyDecoder(Alphabet(kind, False, tuple(symbols)), 3, 100)
    scores = np.eye(4)[[1, 0, 2, 2, 0, 2, 3, 1, 0, 1, 3]] - 1
    return decoder.push(scores[:3]) + decoder.flush(scores[3:], 32)


def test_greedy_decoder_merges_repeats_across_chunks():
    assert decode_greedily("characters", " ab") == [("aab", 0.06, 0.21), ("b", 0.3, 0.32)]
    phones = decode_greedily("phones", ["SH", "a", "b"])
    assert (join_words(phones), phones[1]) == ("SH a a b SH SH b", ("a", 0.06, 0.12))


SENTENCES = st.lists(st.text("abé字", min_size=1, max_size=4), max_size=5).map(" ".join)


@given(st.lists(st.tuples(SENTENCES.filter(bool), SENTENCES), min_size=1, max_size=4))
def test_error_rates_match_jiwer(pairs):
    references, hypotheses = map(list, zip(*pairs, strict=True))
    rates = compute_error_rates(references, hypotheses, "characters")
    assert rates["character_error_rate"] == pytest.approx(jiwer.cer(references, hypotheses))
    assert rates["word_error_rate"] == pytest.approx(jiwer.wer(references, hypotheses))


def test_phone_error_rate_counts_tokens():
    references, hypotheses = ["SH a: t", "a b c"], ["s a: t", "a b c"]
    rates = compute_error_rates(references, hypotheses, "phones", with_intervals=True)
    assert rates == {"phone_error_rate": 1 / 6, "phone_error_rate_interval": [0, 1 / 3]}


def test_subtitles_break_at_pauses_and_escape_markup():
    words = [Word("a", 0.0, 0.2), Word("<b>&", 0.3, 0.9996), Word("c", 2.0, 2.5)]
    transcripts = [TimedTranscript(3599.0, 3602.0, words)]
    assert format_transcripts(transcripts, 4000, "srt") == (
        "1\n00:59:59,000 --> 01:00:00,000\na <b>&\n\n2\n01:00:01,000 --> 01:00:01,500\nc\n\n"
    )
    assert format_transcripts(transcripts, 4000, "vtt").startswith(
        "WEBVTT\n\n1\n00:59:59.000 --> 01:00:00.000\na &lt;b&gt;&amp;\n\n"
    )
    words = [Word("word", index / 10, (index + 1) / 10) for index in range(100)]
    cues = format_transcripts([TimedTranscript(0, 10, words)], 10, "srt").strip().split("\n\n")
    lines = [cue.split("\n")[2:] for cue in cues]
    assert (max(map(len, lines)), max(map(len, itertools.chain(*lines)))) == (2, 39)
    assert " ".join(itertools.chain(*lines)).split() == ["word"] * 100
