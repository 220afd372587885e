"""Fast paths for CPU and GPU, applied to a plain model from outside."""
