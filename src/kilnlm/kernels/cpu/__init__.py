"""Float32 CPU kernels in C, and their bindings. Each is tested against the plain model."""
