"""The model protocol and the architectures, in plain PyTorch. `kilnlm.kernels` adds the fast paths."""
