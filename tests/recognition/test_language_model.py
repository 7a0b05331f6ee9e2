"""N-gram estimation and ARPA files, against direct implementations of their definitions."""

import gzip
import itertools
import math
from collections import Counter

import numpy as np
import pytest

from cpc_audio.errors import DataError
from cpc_audio.recognition import language_data
from cpc_audio.recognition.language_data import LanguageData
from cpc_audio.recognition.language_model import LanguageModel
from cpc_audio.recognition.ngrams import (
    EMPTY_CONTEXT,
    SENTENCE_END,
    SENTENCE_START,
    UNKNOWN,
    count_unique_keys,
    estimate_ngram_model,
    parse_arpa,
)
from cpc_audio.recognition.text import Alphabet

ALPHABET = Alphabet("characters", False, tuple(" abc"))
ARPA = """
\\data\\
ngram 1=5
ngram 2=4

\\1-grams:
-99\t<s>\t-0.3
-0.7\t</s>
-0.5\tAB\t-0.2
-0.6\tABC\t-0.1
-0.9\tCAB

\\2-grams:
-0.2\t<s> AB
-0.1\tAB ABC
-0.4\tABC AB
-0.3\tABC </s>

\\end\\
"""


def score_tokens(model, tokens):
    state, scores = model.score(EMPTY_CONTEXT, SENTENCE_START)[1], []
    for token in tokens:
        score, state = model.score(state, token)
        scores.append(score)
    return scores


def score_text(model, text):
    state, total = model.initial_state, 0.0
    for label in model.alphabet.encode(text):
        score, state = model.score(state, label)
        total += score
    return total + model.score_end(state)


def create_kneser_ney_reference(sentences, token_count, order):
    raw = Counter(
        tuple(sentence[start : start + length])
        for sentence in sentences
        for length in range(1, order + 1)
        for start in range(len(sentence) - length + 1)
    )
    extensions = Counter(ngram[1:] for ngram in raw)
    counts = {
        ngram: count if len(ngram) == order or ngram[0] == SENTENCE_START else extensions[ngram]
        for ngram, count in raw.items()
        if ngram != (SENTENCE_START,)
    }

    def get_discounts(length):
        n = Counter(count for ngram, count in counts.items() if len(ngram) == length)
        if all(n[k] for k in (1, 2, 3, 4)):
            y = n[1] / (n[1] + 2 * n[2])
            if min(values := [k - (k + 1) * y * n[k + 1] / n[k] for k in (1, 2, 3)]) > 0:
                return [0, *values]
        return [0, 0.5, 1, 1.5]

    def get_probability(history, token):
        lower = get_probability(history[1:], token) if history else 1 / (token_count - 1)
        successors = {ngram[-1]: count for ngram, count in counts.items() if ngram[:-1] == history}
        if not successors:
            return lower
        discounts, count = get_discounts(len(history) + 1), successors.get(token, 0)
        reserved = sum(discounts[min(value, 3)] for value in successors.values())
        return (count - discounts[min(count, 3)] + reserved * lower) / sum(successors.values())

    return get_probability


@pytest.mark.parametrize("order", [1, 2, 4])
def test_estimated_model_equals_kneser_ney_definition(order):
    rng, token_count = np.random.default_rng(order), 12
    sentences = [
        [SENTENCE_START, *(2 + np.minimum(rng.geometric(0.3, length), 8)).tolist(), SENTENCE_END]
        for length in rng.integers(1, 9, 60)
    ]
    model = estimate_ngram_model(np.concatenate(sentences), token_count, order)
    get_probability = create_kneser_ney_reference(sentences, token_count, order)
    for tokens in sentences[0][1:], [*rng.integers(2, token_count, 20).tolist(), SENTENCE_END]:
        history = [SENTENCE_START, *tokens]
        expected = [
            get_probability(tuple(history[max(0, index - order + 2) : index + 1]), token)
            for index, token in enumerate(tokens)
        ]
        np.testing.assert_allclose(np.exp(score_tokens(model, tokens)), expected, rtol=1e-5)
    next_scores = [score_tokens(model, [3, 3, token])[-1] for token in range(1, token_count)]
    assert np.exp(next_scores).sum() == pytest.approx(1)


@pytest.mark.parametrize("seed", range(4))
def test_pruned_arpa_scores_equal_backoff_definition(seed):
    rng, words, order = np.random.default_rng(seed), ["<s>", "</s>", "<unk>", *"abc"], 4
    levels = [[(word,) for word in words]]
    while len(levels) < order:  # random subsets, in which many suffixes are missing
        candidates = [(*history, word) for history in levels[-1] for word in words[1:]]
        levels.append([candidates[i] for i in rng.permutation(len(candidates))[::2]])
    table = {
        ngram: (-3 * rng.random(), rng.normal() * (len(ngram) < order) * rng.integers(2))
        for ngram in itertools.chain(*levels)
    }
    lines = ["\\data\\", *(f"ngram {n}={len(level)}" for n, level in enumerate(levels, 1))]
    for length, level in enumerate(levels, 1):
        lines.append(f"\\{length}-grams:")
        lines += (f"{table[g][0]}\t{' '.join(g)}\t{table[g][1] or ''}" for g in level)
    vocabulary, model = parse_arpa([*lines, "\\end\\"], "model.arpa")

    def get_log10_probability(ngram):
        if ngram in table:
            return table[ngram][0]
        return table.get(ngram[:-1], (0, 0))[1] + get_log10_probability(ngram[1:])

    sentence = ["<s>", *rng.choice(words[2:], 200).tolist()]
    expected = [
        get_log10_probability(tuple(sentence[max(0, i - 3) : i + 1])) for i in range(1, 201)
    ]
    actual = score_tokens(model, [vocabulary.get(word, UNKNOWN) for word in sentence[1:]])
    np.testing.assert_allclose(np.array(actual) / math.log(10), expected, atol=1e-5)


@pytest.mark.parametrize(
    "encode",
    [
        str.encode,
        lambda text: gzip.compress(text.encode()),
        lambda text: text.lstrip().replace("\n", "\r\n").replace("\t", " ").encode("utf-8-sig"),
        lambda text: text.lstrip().encode("utf-16"),
    ],
)
def test_word_model_gives_sentence_its_arpa_probability(tmp_path, encode):
    (path := tmp_path / "model").write_bytes(encode(ARPA))
    model = LanguageData(path, ALPHABET).build_model(["ab c"])
    weights = type(model.weights)(weight=1, word_fraction=1, symbol_bonus=0)
    content = LanguageModel(ALPHABET, model.symbols, model.words, (), weights).to_bytes()
    model = LanguageModel.from_bytes(content, ALPHABET)
    assert score_text(model, "ab abc") == pytest.approx(-0.6 * math.log(10))
    assert score_text(model, "ab cab") == pytest.approx((-0.2 - 0.2 - 0.9 - 0.7) * math.log(10))
    assert -30 < score_text(model, "ab bca") < score_text(model, "ab abc")


@pytest.mark.parametrize(
    ("alphabet", "tokens", "likely", "unlikely"),
    [
        (ALPHABET, ("A", "B", "C"), "ab", "ba"),
        (Alphabet("characters", False, tuple("你好吗")), tuple("你好吗"), "你好", "好你"),
        (Alphabet("phones", False, ("AA", "SH", "T")), ("AA", "SH", "T"), "AA SH", "SH AA"),
    ],
)
def test_symbol_arpa_and_text_prefer_known_order(tmp_path, alphabet, tokens, likely, unlikely):
    arpa = ARPA.replace("ABC", "{1}").replace("CAB", "{2}").replace("AB", "{0}").format(*tokens)
    for content in arpa, f"{likely}\n":
        (path := tmp_path / "model").write_text(content, "utf-8")
        model = LanguageData(path, alphabet).build_model([])
        assert score_text(model, likely) > score_text(model, unlikely) + 1


def test_text_is_normalised_and_unwritable_words_are_dropped(tmp_path):
    (path := tmp_path / "text").write_text("12-3 Ab, CAB!\n\nabc axb ca\n")
    model = LanguageData(path, ALPHABET).build_model(["b"])
    assert model.words.vocabulary == ["ab", "abc", "b", "ca", "cab"]


def test_sentences_are_found_and_excluded_across_line_breaks(tmp_path):
    sentence, other = "abc cab bca aab bbc cca abab", "cab cab cab cab cab cab cab"
    (path := tmp_path / "text").write_text("ccc abc cab bca\naab bbc cca abab. Aaa\nba\n")
    data = LanguageData(path, ALPHABET)
    assert data.find_in_text([sentence, other, "ba", "cab", "b"], ["b"]) == {sentence, "ba", "b"}
    model = data.build_model(["b", sentence], excluded_sentences={sentence, "ba", "b"})
    assert model.words.vocabulary == ["aaa", "b", "ccc"]
    path.write_text(ARPA)
    listed = " ".join(["ab abc"] * 4)
    assert LanguageData(path, ALPHABET).find_in_arpa([listed, f"{listed} ab", other]) == {listed}


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARPA[:-40].encode(), "not a valid ARPA file at line"),
        (ARPA.replace("2=4", "2=5").encode(), "line 19: expected one of 5 2-grams"),
        (ARPA.replace("AB ABC", "AB X").encode(), "'X' is not among"),
        (ARPA.replace("-0.5", "nan").encode(), "log10"),
        (ARPA.replace("2=4", "2=999999999").encode(), "the limit is"),
        (gzip.compress(ARPA.encode())[:-20], "Cannot read"),
        (b"ab caf\xe9", "Cannot read"),
        (b"mmap lm\0", "binary"),
        (b" \n", "has no text"),
        ("где кот ab".encode(), "only 25%"),
        (b"ab " * 200, "over 500 characters"),
    ],
)
def test_invalid_file_is_rejected_with_its_cause(tmp_path, monkeypatch, content, message):
    monkeypatch.setattr(language_data, "MAX_TEXT_CHARACTERS", 500)
    (path := tmp_path / "model").write_bytes(content)
    with pytest.raises(DataError, match=message):
        LanguageData(path, ALPHABET)


@pytest.mark.parametrize("key_range", [1, 70, 10**12])
def test_count_unique_keys_matches_numpy(key_range):
    keys = np.random.default_rng(0).integers(key_range, size=50)
    expected = np.unique(keys, return_inverse=True, return_counts=True)
    np.testing.assert_equal(count_unique_keys(keys), tuple(expected))
