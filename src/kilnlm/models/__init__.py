"""The model protocol and the architectures."""
