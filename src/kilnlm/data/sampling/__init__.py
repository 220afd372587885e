"""Token stores to batches: order, packing and prefetching."""
