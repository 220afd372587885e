"""One tokenizer protocol and its implementations."""
