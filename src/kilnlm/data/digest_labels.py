"""What `run.json` calls the digests of a run's data. A source's label is followed by its number."""

TRAIN_SOURCE_LABEL = "training source"
VALIDATION_SOURCE_LABEL = "validation source"
TOKENIZER_LABEL = "the tokenizer"
