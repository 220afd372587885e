"""What a run stores and how it is read back: its folder, logs, checkpoints and saved models."""
