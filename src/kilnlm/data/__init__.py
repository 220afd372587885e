"""From files to batches. `corpus.open_corpus` is the way in.

readers/    files to records: texts, or rows of token ids
tokenize/   records to token shards in the cache, all at once or as a stream
store/      shards and pre-tokenized files as one array of ids with a document index; the validation split
sampling/   that array to batches: shuffling, mixing, packing and the label shift
"""
