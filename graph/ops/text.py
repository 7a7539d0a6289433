"""Operators on strings, which are Python `str` in arrays of dtype object. All run on the host."""

import re
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from graph import dims
from graph.allowance import admit
from graph.errors import ModelError, ShapeError
from graph.registry import composite, primitive
from graph.tracer import Tracer
from graph.types import BOOL, FLOAT32, INT64, STRING, Array, TensorType
from graph.var import Var

_CASES: dict[str, Callable[[str], str]] = {"NONE": str, "LOWER": str.lower, "UPPER": str.upper}


def _strings(x: Var) -> Var:
    if x.dtype != STRING:
        raise ShapeError(f"expected strings, not {x.dtype.name}")
    return x


def _compile(pattern: str) -> re.Pattern[str]:
    """ONNX's patterns are RE2's, whose \\d, \\w and \\b know only ASCII but whose (?i) knows Unicode."""
    if re.search(r"\[:\^?[a-z]+:\]", pattern):
        raise ModelError(f"the pattern {pattern!r} has a POSIX class, which is not supported")
    folds_unicode = not pattern.isascii() and re.search(r"\(\?[a-z]*i", pattern)
    if folds_unicode and re.search(r"(?i)\\[bdsw]", pattern):
        raise ModelError(f"the pattern {pattern!r} mixes ASCII classes with Unicode case folding")
    try:
        return re.compile(pattern, 0 if folds_unicode else re.ASCII)
    except re.error as error:
        raise ModelError(f"the pattern {pattern!r} is not supported: {error}") from error


def _padded(rows: Sequence[Sequence[str]], shape: tuple[int, ...], fill: str) -> Array:
    width = max(map(len, rows), default=0)
    return np.array([[*row, *[fill] * (width - len(row))] for row in rows], STRING).reshape(*shape, width)


@composite("StringConcat")
def string_concat(b: Tracer, x: Var, y: Var) -> Var:
    return b.op.concatenate_strings(_strings(x), _strings(y))


@primitive("concatenate_strings", lambda b, x, y: TensorType(STRING, b.broadcast_shapes(x.shape, y.shape)))
def concatenate_strings(x: Array, y: Array) -> Array:
    admit(sum(sum(map(len, side.flat)) for side in np.broadcast_arrays(x, y)))
    return np.asarray(x + y, STRING)


@composite("RegexFullMatch")
def regex_full_match(b: Tracer, x: Var, *, pattern: str = "") -> Var:
    _compile(pattern)
    return b.op.match_strings(_strings(x), pattern=pattern)


@primitive("match_strings", lambda b, x, *, pattern: TensorType(BOOL, x.shape))
def match_strings(x: Array, *, pattern: str) -> Array:
    match = _compile(pattern).fullmatch
    return np.array([match(text) is not None for text in x.flat], BOOL).reshape(x.shape)


@composite("StringSplit")
def string_split(b: Tracer, x: Var, *, delimiter: str = "", maxsplit: int = -1) -> Any:
    return b.op.split_strings(_strings(x), delimiter=delimiter, maxsplit=maxsplit)


def split_types(b: Tracer, x: Var, **settings: Any) -> tuple[TensorType, TensorType]:
    return TensorType(STRING, (*x.shape, b.fresh())), TensorType(INT64, x.shape)


@primitive("split_strings", split_types)
def split_strings(x: Array, *, delimiter: str, maxsplit: int) -> tuple[Array, Array]:
    rows = [text.split(delimiter or None, maxsplit) for text in x.flat]
    return _padded(rows, x.shape, ""), np.array(list(map(len, rows)), INT64).reshape(x.shape)


@composite("StringNormalizer")
def string_normalizer(
    b: Tracer,
    x: Var,
    *,
    case_change_action: str = "NONE",
    is_case_sensitive: int = 0,
    stopwords: Sequence[str] = (),
    locale: str = "",
) -> Var:
    """Cases change by Unicode's rules, whatever the locale."""
    if case_change_action not in _CASES:
        raise ModelError(f"there is no case change {case_change_action!r}")
    b.require(dims.equal(dims.product(x.shape[:-1]), 1), "expected one row of strings, not shape {}", x.shape)
    fold = "NONE" if is_case_sensitive else "LOWER"
    dropped = frozenset(map(_CASES[fold], stopwords))
    return b.op.normalize_strings(_strings(x), case=case_change_action, fold=fold, dropped=dropped)


@primitive("normalize_strings", lambda b, x, **settings: TensorType(STRING, (*x.shape[:-1], b.fresh(1))))
def normalize_strings(x: Array, *, case: str, fold: str, dropped: frozenset[str]) -> Array:
    kept = [_CASES[case](text) for text in x.flat if _CASES[fold](text) not in dropped]
    return np.array(kept or [""], STRING).reshape(*x.shape[:-1], -1)


@composite("com.microsoft::Tokenizer")
def tokenizer(
    b: Tracer,
    x: Var,
    *,
    mark: int,
    mincharnum: int,
    pad_value: str,
    separators: Sequence[str] = (),
    tokenexp: str = "",
) -> Var:
    """The first step of scikit-learn's text vectorisers, as skl2onnx exports them."""
    tokenexp = "(?s)." if tokenexp == "." else tokenexp  # which asks for every character, line breaks too
    for pattern in (*separators, tokenexp):
        _compile(pattern)
    rules = {"separators": tuple(separators), "token": tokenexp, "shortest": mincharnum}
    return b.op.tokenize(_strings(x), mark=bool(mark), fill=pad_value, **rules)


@primitive("tokenize", lambda b, x, **settings: TensorType(STRING, (*x.shape, b.fresh())))
def tokenize(
    x: Array, *, separators: tuple[str, ...], token: str, shortest: int, mark: bool, fill: str
) -> Array:
    def tokens(text: str) -> list[str]:
        found = [match[0] for match in _compile(token).finditer(text)] if token else [text]
        for separator in separators:
            split = _compile(separator)
            found = [piece for part in found for piece in split.split(part)[:: split.groups + 1]]
        found = [piece for piece in found if len(piece) >= max(shortest, 1)]
        return ["\x02", *found, "\x03"] if mark else found

    return _padded(list(map(tokens, x.flat)), x.shape, fill)


@composite("TfIdfVectorizer")
def tf_idf_vectorizer(
    b: Tracer,
    x: Var,
    *,
    mode: str,
    min_gram_length: int,
    max_gram_length: int,
    max_skip_count: int,
    ngram_counts: Sequence[int],
    ngram_indexes: Sequence[int],
    pool_int64s: Sequence[int] = (),
    pool_strings: Sequence[str] = (),
    weights: Sequence[float] = (),
) -> Var:
    if mode not in ("TF", "IDF", "TFIDF"):
        raise ModelError(f"there is no weighting mode {mode!r}")
    if x.rank not in (1, 2):
        raise ShapeError(f"expected one or two axes, not {x.type}")
    pool = tuple(pool_strings or pool_int64s)
    spans = enumerate(zip(ngram_counts, (*ngram_counts[1:], len(pool)), strict=True), 1)
    if not all(0 <= start <= len(pool) for start in ngram_counts) or min(ngram_indexes) < 0:
        raise ShapeError("ngram_counts must be positions in the pool, and ngram_indexes cannot be negative")
    grams = [pool[at : at + length] for length, (start, end) in spans for at in range(start, end, length)]
    width = max(ngram_indexes) + 1
    counts = b.op.count_ngrams(
        x,
        columns=dict(zip(grams, ngram_indexes, strict=True)),
        width=width,
        lengths=tuple(range(max(min_gram_length, 1), min(max_gram_length, len(ngram_counts)) + 1)),
        skips=max_skip_count,
    )
    if mode == "IDF":
        counts = b.op.minimum(counts, 1)
    if mode == "TF" or not weights:
        return counts
    admit(width * FLOAT32.itemsize)
    by_column = np.ones(width, FLOAT32)
    by_column[list(ngram_indexes)] = weights
    return counts * by_column


@primitive("count_ngrams", lambda b, x, *, width, **settings: TensorType(FLOAT32, (*x.shape[:-1], width)))
def count_ngrams(
    x: Array, *, columns: dict[tuple[Any, ...], int], width: int, lengths: tuple[int, ...], skips: int
) -> Array:
    rows = np.atleast_2d(x).tolist()
    counts = np.zeros((len(rows), width), FLOAT32)
    for row, tally in zip(rows, counts, strict=True):
        for length in lengths:
            for stride in range(1, 2 + min(skips, len(row)) * (length > 1)):
                grams = zip(*(row[k * stride :] for k in range(length)), strict=False)
                np.add.at(tally, [columns[gram] for gram in grams if gram in columns], 1)
    return counts.reshape(*x.shape[:-1], width)
