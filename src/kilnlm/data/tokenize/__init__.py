"""Records to token shards: encoding, the cache and streaming."""
