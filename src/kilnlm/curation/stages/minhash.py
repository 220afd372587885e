"""MinHash with locality-sensitive hashing: two documents are near duplicates if they agree in a whole band."""

import numpy as np
from rensa import RMinHash

from kilnlm.config.cleaning import CleanConfig
from kilnlm.curation.stages.words import Hashes, Words, scramble

_SEED = 1
_HASH_BITS = 32


def band_hashes(words: Words, config: CleanConfig) -> Hashes:
    """One for each band, and none for a text without words. Different bands never share a hash."""
    shingles = scramble(words.ngrams(config.minhash_ngram))
    if len(shingles) == 0:
        return shingles
    size = config.minhash_bands * config.minhash_rows
    matrix = RMinHash.digest_matrix_from_flat_token_hashes(shingles, [0, len(shingles)], size, _SEED)
    signature = np.array(matrix.to_rows()[0], np.uint64)
    signature |= np.arange(size, dtype=np.uint64) << _HASH_BITS
    return scramble(signature).reshape(config.minhash_bands, config.minhash_rows).sum(axis=1)
