"""A sample of a source's documents as text, and the signs in it that the source needs `kilnlm clean`."""

import heapq
import re
from collections import Counter
from typing import NamedTuple

from xxhash import xxh3_64_intdigest

from kilnlm.data.store.token_store import TokenStore
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.tokenizers import Tokenizer

_SAMPLED_DOCUMENTS = 2000
_SAMPLED_TOKENS = 400  # of each
_TAG = re.compile(
    r"</[A-Za-z][\w:.-]*>|<[A-Za-z][\w:.-]*\s[^<>=]{1,40}=[^<>]{1,1000}>"
)  # not WikiText's <unk>
_MAX_MARKUP_FRACTION = 0.15
# Each document is sketched by its lowest hashes of 5-grams (bottom-k MinHash).
_SHINGLE_WORDS = 5
_MAX_WORD_CHARS = 20
_SKETCH_SIZE = 10
_MIN_SHARED_HASHES = 7
_MAX_NEAR_DUPLICATE_FRACTION = 0.1
_MIN_NEAR_DUPLICATES = 3


class Passage(NamedTuple):
    token_ids: list[int]
    text: str
    is_document: bool
    """As opposed to one of several from the same document."""


def sample_passages(store: TokenStore, tokenizer: Tokenizer) -> list[Passage]:
    """The middles of evenly spaced documents, as their ends may be the same header and footer."""
    length = _SAMPLED_TOKENS * tokenizer.ids_per_symbol
    documents = store.num_documents if store.has_document_index else 0
    if documents > 1:
        spans = []
        for index in range(0, documents, ceil_div(documents, _SAMPLED_DOCUMENTS)):
            start, stop = store.document_end(index - 1), store.document_end(index)
            spare = max(0, stop - start - length) // 2
            start += spare - spare % tokenizer.ids_per_symbol
            spans.append((start, min(stop, start + length)))
    else:
        stride = length * ceil_div(store.num_tokens, length * _SAMPLED_DOCUMENTS)
        spans = [
            (start, min(start + length, store.num_tokens)) for start in range(0, store.num_tokens, stride)
        ]
    windows = (store.read(start, stop).tolist() for start, stop in spans if start < stop)
    return [Passage(token_ids, tokenizer.decode(token_ids), documents > 1) for token_ids in windows]


def check_for_cleaning(name: str, passages: list[Passage]) -> dict[str, float]:
    """The fractions of the sample that are markup and near duplicates. Warns where they are high."""
    characters = sum(len(passage.text) for passage in passages)
    markup = (
        1 - sum(len(_TAG.sub("", passage.text)) for passage in passages) / characters if characters else 0.0
    )
    if markup > _MAX_MARKUP_FRACTION:
        notices.warn(
            f"{name} looks like markup: {markup:.0%} of a sample is HTML or XML tags, which the model would learn. "
            "`kilnlm clean` extracts the text."
        )
    documents = [passage.text for passage in passages if passage.is_document]
    copies = _count_near_duplicates(documents)
    fraction = copies / max(1, len(documents))
    if copies >= _MIN_NEAR_DUPLICATES and fraction > _MAX_NEAR_DUPLICATE_FRACTION:
        notices.warn(
            f"{name} holds many near duplicates: {fraction:.0%} of a sample of {len(documents):,} documents. "
            "`kilnlm clean` removes them."
        )
    return {"markup": markup, "near_duplicates": fraction}


def _count_near_duplicates(texts: list[str]) -> int:
    first_with_hash: dict[int, int] = {}
    copies = 0
    for number, text in enumerate(texts):
        words = text.split()
        if len(words) * _MAX_WORD_CHARS < len(text):  # a script without spaces
            words = list(text)
        if len(words) < _SHINGLE_WORDS + _SKETCH_SIZE:
            continue
        shingles = zip(*(words[offset:] for offset in range(_SHINGLE_WORDS)), strict=False)
        hashes = {xxh3_64_intdigest(" ".join(shingle).encode()) for shingle in shingles}
        firsts = Counter(
            first_with_hash.setdefault(one, number) for one in heapq.nsmallest(_SKETCH_SIZE, hashes)
        )
        del firsts[number]
        copies += max(firsts.values(), default=0) >= _MIN_SHARED_HASHES
    return copies
