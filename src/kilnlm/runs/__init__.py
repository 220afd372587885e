"""The run folder: checkpoints, metrics and events."""
