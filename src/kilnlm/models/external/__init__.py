"""Models whose code is not kilnlm's: those of transformers, and a user's own."""
