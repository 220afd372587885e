"""Token ids on disk: cached shards, pre-tokenised files, and the validation split."""
