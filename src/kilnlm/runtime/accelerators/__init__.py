"""What differs between GPUs, and between them and a CPU."""
