"""Token ids on disk: cached shards, pre-tokenized files, and the validation split."""
