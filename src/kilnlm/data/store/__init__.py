"""Token shards and token files, and the validation split."""
