"""The bit transformer: a causal language model whose vocabulary is 0 and 1."""
