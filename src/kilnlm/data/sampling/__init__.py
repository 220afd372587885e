"""Token stores to batches: shuffling, mixing, packing and prefetching."""
