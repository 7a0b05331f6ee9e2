"""Backoff n-gram models: Kneser-Ney estimation, the ARPA format and lookup.

This module does not import torch.
"""

import itertools
import math
import re
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from cpc_audio.errors import DataError

SENTENCE_START, SENTENCE_END, UNKNOWN, FIRST_TOKEN = range(4)
"""Token ids. The vocabulary is numbered from `FIRST_TOKEN`."""
EMPTY_CONTEXT = 0
"""The state without any history, which is the root of the trie."""
MAX_ARPA_NGRAMS = 20_000_000

_SPECIAL_TOKENS = {"<s>": SENTENCE_START, "</s>": SENTENCE_END, "<unk>": UNKNOWN}
_MISSING_LOG10_PROBABILITY = -100.0  # as in KenLM
_FALLBACK_DISCOUNTS = 0.5, 1.0, 1.5  # as in KenLM, for counts too sparse to estimate them
_MAX_TABLE_ENTRIES_PER_KEY = 4  # a table of this size takes about as much memory as sorting
_ARPA_COUNT = re.compile(r"ngram\s+(\d{1,3})\s*=\s*(\d{1,18})")


class NgramArrays(NamedTuple):
    """A trie with one node per n-gram, sorted by (order, parent, token).

    Node 0 is the root, and node `1 + token` is a token's unigram. Logarithms are natural.
    """

    tokens: np.ndarray
    child_offsets: np.ndarray
    """The children of a node are the nodes `child_offsets[node] : child_offsets[node + 1]`."""
    suffixes: np.ndarray
    """The node of the longest proper suffix that is in the trie."""
    log_probabilities: np.ndarray
    log_backoffs: np.ndarray


class NgramModel:
    """Scores token sequences. A state is the node of the longest history that still matters.

    Raises:
        ValueError: If `arrays` is not a valid trie.
    """

    def __init__(self, arrays: NgramArrays) -> None:
        tokens, offsets, suffixes, *weights = self.arrays = arrays
        self.token_count = int(offsets[1]) - 1
        if not (
            all(field.shape == tokens.shape for field in (offsets[1:], suffixes, *weights))
            and all(field.dtype == np.int32 for field in (tokens, offsets, suffixes))
            and all(field.dtype == np.float32 and np.isfinite(field).all() for field in weights)
            and self.token_count >= FIRST_TOKEN
            and offsets[-1] == len(tokens)
            and (offsets[:-1] > np.arange(len(tokens))).all()
            and (np.diff(offsets) >= 0).all()
            and ((suffixes[1:] >= 0) & (suffixes[1:] < np.arange(1, len(tokens)))).all()
        ):
            raise ValueError("the n-gram arrays are inconsistent")
        # Indexing a memoryview is several times faster than indexing an array.
        self._views = tuple(field.data for field in arrays)

    def __reduce__(self) -> tuple[type, tuple[NgramArrays]]:
        return NgramModel, (self.arrays,)

    def score(self, state: int, token: int) -> tuple[float, int]:
        """Return the log-probability of `token` in `state`, and the state that follows it."""
        tokens, offsets, suffixes, log_probabilities, log_backoffs = self._views
        log_probability = 0.0
        while state:
            stop = offsets[state + 1]
            node = bisect_left(tokens, token, offsets[state], stop)
            if node < stop and tokens[node] == token:
                break
            log_probability += log_backoffs[state]
            state = suffixes[state]
        else:
            node = token + 1
        log_probability += log_probabilities[node]
        # The shortest equivalent history lets the beam search recombine more hypotheses.
        while node and offsets[node] == offsets[node + 1] and not log_backoffs[node]:
            node = suffixes[node]
        return log_probability, node

    def has_all_ngrams(self, sequence: Sequence[int]) -> bool:
        """Return whether `sequence` is scored without backing off. False for a unigram model."""
        tokens, offsets = self._views[:2]
        order, first_node = 0, 1
        while first_node < len(tokens):
            order, first_node = order + 1, offsets[first_node]
        for start in range(max(1, len(sequence) - order + 1)):
            node = EMPTY_CONTEXT
            for token in sequence[start : start + order]:
                stop = offsets[node + 1]
                node = bisect_left(tokens, token, offsets[node], stop)
                if node == stop or tokens[node] != token:
                    return False
        return order > 1


def estimate_ngram_model(tokens: np.ndarray, token_count: int, order: int) -> NgramModel:
    """Estimate an interpolated modified Kneser-Ney model (Chen and Goodman, 1998).

    Args:
        tokens: Concatenated sentences, each between `SENTENCE_START` and `SENTENCE_END`.
        token_count: The size of the vocabulary, including the special tokens.
        order: The length of the longest n-grams.
    """
    # For each order: every n-gram's count, and its parent and suffix within the previous order.
    root = np.zeros(token_count, np.int64)
    levels = [(np.arange(token_count), np.bincount(tokens, minlength=token_count), root, root)]
    ngram_ids, positions = tokens.astype(np.int64), np.flatnonzero(tokens != SENTENCE_START)
    while len(levels) < order and len(positions):
        keys, inverse, counts = count_unique_keys(
            ngram_ids[positions - 1] * token_count + tokens[positions]
        )
        suffixes = np.empty_like(keys)
        suffixes[inverse] = ngram_ids[positions]
        ngram_ids[positions] = inverse
        levels.append((keys % token_count, counts, keys // token_count, suffixes))
        positions = positions[tokens[positions] != SENTENCE_END] + 1

    builder, lower_probabilities = _TrieBuilder(token_count), np.array([1 / (token_count - 1)])
    for index, (last_tokens, counts, parents, suffixes) in enumerate(levels):
        if index + 1 < len(levels):
            # Only an n-gram that starts a sentence has no left extension. It keeps its count.
            extension_counts = np.bincount(levels[index + 1][3], minlength=len(counts))
            counts = np.where(extension_counts, extension_counts, counts)
        if not index:
            counts[SENTENCE_START] = 0
        discounts = _estimate_discounts(counts)[np.minimum(counts, 3)]
        totals, discounted = (
            np.bincount(parents, weights, len(lower_probabilities))
            for weights in (counts, discounts)
        )
        backoffs = np.where(totals, discounted / np.maximum(totals, 1), 1.0)
        lower_probabilities = (counts - discounts) / np.maximum(totals[parents], 1) + (
            backoffs[parents] * lower_probabilities[suffixes]
        )
        offset = builder.last_order_offset
        builder.log_backoffs[offset:] = np.log(backoffs)
        builder.add_order(
            parents + offset, last_tokens, suffixes + offset, np.log(lower_probabilities)
        )
    return builder.build()


def count_unique_keys(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return `np.unique`'s values, inverse and counts, in linear time for dense integer `keys`."""
    if keys.max() > _MAX_TABLE_ENTRIES_PER_KEY * len(keys):
        return np.unique(keys, return_inverse=True, return_counts=True)
    table = np.bincount(keys)
    values = np.flatnonzero(table)
    counts = table[values]
    table[values] = np.arange(len(values))
    return values, table[keys], counts


def _estimate_discounts(counts: np.ndarray) -> np.ndarray:
    """Return the discounts for the counts 0, 1, 2 and 3 or more."""
    frequencies = np.bincount(np.minimum(counts, 5), minlength=5)[1:5]
    if frequencies.all():
        ranks, ratio = np.arange(1, 4), frequencies[0] / (frequencies[0] + 2 * frequencies[1])
        discounts = ranks - (ranks + 1) * ratio * frequencies[1:] / frequencies[:-1]
        if (discounts > 0).all():
            return np.array([0, *discounts])
    return np.array([0, *_FALLBACK_DISCOUNTS])


class _TrieBuilder:
    """Accumulates a trie one order at a time. A node's key is `parent * token_count + token`."""

    def __init__(self, token_count: int) -> None:
        self._token_count, self.last_order_offset = token_count, 0
        self._keys, self.suffixes = np.array([-1]), np.zeros(1, np.int32)
        self._log_probabilities, self.log_backoffs = np.zeros((2, 1), np.float32)

    def add_order(
        self,
        parents: np.ndarray,
        tokens: np.ndarray,
        suffixes: np.ndarray,
        log_probabilities: np.ndarray,
    ) -> None:
        """Append n-grams sorted by (parent, token)."""
        self.last_order_offset = len(self._keys)
        self._keys = np.append(self._keys, parents * self._token_count + tokens)
        self.suffixes = np.append(self.suffixes, suffixes.astype(np.int32))
        self._log_probabilities = np.append(
            self._log_probabilities, log_probabilities.astype(np.float32)
        )
        self.log_backoffs = np.append(self.log_backoffs, np.zeros(len(tokens), np.float32))

    def find_children(self, parents: np.ndarray, tokens: np.ndarray) -> np.ndarray:
        """Return the node of each (parent, token), or -1 if there is none."""
        keys = parents.astype(np.int64) * self._token_count + tokens
        nodes = np.minimum(np.searchsorted(self._keys, keys), len(self._keys) - 1)
        return np.where((self._keys[nodes] == keys) & (parents >= 0), nodes, -1)

    def build(self) -> NgramModel:
        parents, tokens = np.divmod(self._keys, self._token_count)
        offsets = np.cumsum(np.bincount(parents + 1, minlength=len(parents) + 1), dtype=np.int32)
        weights = self._log_probabilities, self.log_backoffs
        return NgramModel(NgramArrays(tokens.astype(np.int32), offsets, self.suffixes, *weights))


def parse_arpa(lines: Iterable[str], path: Path) -> tuple[dict[str, int], NgramModel]:
    """Parse a model in the ARPA format, of any order.

    Args:
        lines: The lines of the file.
        path: The file, for error messages.

    Returns:
        The token id of each word other than `<s>`, `</s>` and `<unk>`, and the model.

    Raises:
        DataError: If the file is malformed, truncated or has over `MAX_ARPA_NGRAMS` n-grams.
    """
    parser = _ArpaParser(lines)
    try:
        return parser.parse(path)
    except ValueError as error:
        raise DataError(
            f"{path} is not a valid ARPA file at line {parser.line_number}: {error}. "
            "Download or generate it again."
        ) from None


class _ArpaParser:
    def __init__(self, lines: Iterable[str]) -> None:
        self.line_number, self._lines = 0, self._iterate_lines(lines)
        self._vocabulary = dict(_SPECIAL_TOKENS)

    def _iterate_lines(self, lines: Iterable[str]) -> Iterator[str]:
        for self.line_number, line in enumerate(lines, 1):
            if line := line.strip(" \t\r\n"):
                yield line
        raise ValueError("it ends before \\end\\")

    def parse(self, path: Path) -> tuple[dict[str, int], NgramModel]:
        while next(self._lines) != "\\data\\":
            pass
        counts = []
        while match := _ARPA_COUNT.fullmatch(heading := next(self._lines)):
            counts.append(int(match[2]))
        if not any(counts[:1]):
            raise ValueError("the header declares no 1-grams")
        if sum(counts) > MAX_ARPA_NGRAMS:
            raise DataError(
                f"{path} has {sum(counts):,} n-grams, and the limit is {MAX_ARPA_NGRAMS:,}. "
                "Use a pruned model."
            )
        for order, count in enumerate(counts, 1):
            if heading != f"\\{order}-grams:":
                raise ValueError(f"expected \\{order}-grams:, found {heading[:40]!r}")
            ngrams, weights = self._parse_section(order, count)
            if order == 1:
                builder = _TrieBuilder(len(self._vocabulary))
                missing = np.setdiff1d(np.arange(FIRST_TOKEN), ngrams)
                ngrams = np.append(ngrams, missing)[:, None]
                weights = np.vstack([weights, *[[_MISSING_LOG10_PROBABILITY, 0]] * len(missing)])
            if order == len(counts):
                weights[:, 1] = 0  # the highest order is never a history
            _add_ngrams(builder, ngrams, np.maximum(weights, _MISSING_LOG10_PROBABILITY))
            heading = next(self._lines)
        if heading != "\\end\\":
            raise ValueError(f"expected \\end\\, found {heading[:40]!r}")
        words = {word: token for word, token in self._vocabulary.items() if token >= FIRST_TOKEN}
        return words, builder.build()

    def _parse_section(self, order: int, count: int) -> tuple[np.ndarray, np.ndarray]:
        """Return (count, order) tokens, and (count, 2) log10 probabilities and backoffs."""
        vocabulary, tokens, weights = self._vocabulary, array("i"), array("d")
        for line in itertools.islice(self._lines, count):
            # Only ASCII white space separates fields: a token may be a no-break space.
            fields = list(filter(None, line.replace("\t", " ").split(" ")))
            if not order < len(fields) <= order + 2:
                raise ValueError(f"expected one of {count} {order}-grams, found {line[:40]!r}")
            if order == 1:
                vocabulary.setdefault(fields[1], len(vocabulary))
            try:
                tokens.extend(map(vocabulary.__getitem__, fields[1 : order + 1]))
            except KeyError as error:
                raise ValueError(f"the word {error} is not among the 1-grams") from None
            log_probability = float(fields[0])
            log_backoff = float(fields[-1]) if len(fields) > order + 1 else 0.0
            if not (log_probability < 1 and log_backoff < -_MISSING_LOG10_PROBABILITY):
                raise ValueError(f"{line[:40]!r} does not have log10 probabilities")
            weights.extend((log_probability, log_backoff))
        return np.array(tokens).reshape(count, order), np.array(weights).reshape(count, 2)


def _add_ngrams(builder: _TrieBuilder, ngrams: np.ndarray, log10_weights: np.ndarray) -> None:
    """Add the unsorted (count, order) n-grams of an ARPA section."""
    parents, tokens = np.zeros(len(ngrams), np.int64), ngrams[:, -1]
    for column in ngrams.T[:-1]:
        parents = builder.find_children(parents, column)
    if (parents < 0).any():
        raise ValueError(f"a {ngrams.shape[1]}-gram above has a history that is not listed")
    sorting = np.lexsort((tokens, parents))
    parents, tokens, weights = parents[sorting], tokens[sorting], log10_weights[sorting]
    if ((np.diff(parents) == 0) & (np.diff(tokens) == 0)).any():
        raise ValueError(f"a {ngrams.shape[1]}-gram above is listed twice")
    # Pruning may have removed an n-gram's longest suffix, so shorter ones are tried in turn.
    suffixes, histories = np.where(parents, -1, EMPTY_CONTEXT), parents.copy()
    while (is_pending := suffixes < 0).any():
        histories[is_pending] = builder.suffixes[histories[is_pending]]
        suffixes[is_pending] = builder.find_children(histories[is_pending], tokens[is_pending])
    builder.add_order(parents, tokens, suffixes, weights[:, 0] * math.log(10))
    builder.log_backoffs[builder.last_order_offset :] = weights[:, 1] * math.log(10)
