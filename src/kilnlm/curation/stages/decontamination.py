"""Finding documents that share a long n-gram with held-out text, as for GPT-3 (arXiv 2005.14165, appendix C)."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from kilnlm.config.cleaning import MIN_NGRAM_WORDS
from kilnlm.curation.stages.words import Words, is_among
from kilnlm.runtime.files import atomic_folder


def write_index(documents: Iterable[tuple[str, str]], overlap_words: int, folder: Path) -> None:
    """From each held-out document's source and text. Workers map the arrays, and so share one copy."""
    sources, short_lengths = [], set()
    ngrams, openings = [np.zeros(0, np.uint64)], [np.zeros(0, np.uint64)]
    for source, text in documents:
        words = Words(text)
        sources.append(source)
        ngrams.append(words.ngrams(overlap_words))
        if MIN_NGRAM_WORDS <= len(words) < overlap_words:
            short_lengths.add(len(words))
            openings.append(words.ngrams(MIN_NGRAM_WORDS)[:1])
    owners = np.arange(len(sources), dtype=np.uint32).repeat([len(some) for some in ngrams[1:]])
    distinct, firsts = np.unique(np.concatenate(ngrams), return_index=True)
    with atomic_folder(folder) as draft:
        np.save(draft / "ngrams.npy", distinct)
        np.save(draft / "owners.npy", owners[firsts])
        np.save(draft / "openings.npy", np.unique(np.concatenate(openings)))
        (draft / "index.json").write_text(json.dumps([sources, sorted(short_lengths)]), "utf-8")


class Overlap(NamedTuple):
    source: str
    """Of the first held-out document that it is with."""
    line_numbers: set[int]

    def split(self, text: str) -> tuple[str, str]:
        """The other lines, and these."""
        lines = text.split("\n")
        rest = (line for number, line in enumerate(lines) if number not in self.line_numbers)
        return "\n".join(rest), "\n".join(lines[number] for number in sorted(self.line_numbers))


class HeldOutIndex:
    def __init__(self, folder: Path, overlap_words: int) -> None:
        self._overlap_words = overlap_words
        self._ngrams, self._owners, self._openings = (
            np.asarray(np.load(folder / f"{name}.npy", mmap_mode="r"))
            for name in ("ngrams", "owners", "openings")
        )
        self._sources, self._short_lengths = json.loads((folder / "index.json").read_bytes())

    def find(self, words: Words) -> Overlap | None:
        lengths = [self._overlap_words]
        # A short one is looked for only where its first words occur.
        if self._short_lengths and is_among(words.ngrams(MIN_NGRAM_WORDS), self._openings).any():
            lengths += self._short_lengths
        owners, is_shared = [], np.zeros(len(words), bool)
        for length in lengths:
            ngrams = words.ngrams(length)
            ordered = np.sort(ngrams)  # so that the search stays within the CPU's cache
            shared = ordered[is_among(ordered, self._ngrams)]
            if len(shared):
                owners.append(self._owners[self._ngrams.searchsorted(shared)].min())
                starts = is_among(ngrams, shared)
                is_shared |= np.convolve(starts, np.ones(min(length, len(words)), bool))
        if not owners:
            return None
        return Overlap(self._sources[min(owners)], set(words.line_numbers()[is_shared].tolist()))
