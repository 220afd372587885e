"""One tokenizer protocol and its implementations."""

from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.loading import has_tokenizer, load_tokenizer

__all__ = ["Tokenizer", "has_tokenizer", "load_tokenizer"]
