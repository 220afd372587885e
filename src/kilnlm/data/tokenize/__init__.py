"""Records to token shards: chunking, encoding, the cache, streaming and BPE training."""
