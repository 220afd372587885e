"""Fast paths, applied to a plain model from outside."""
