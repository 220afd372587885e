import numpy as np
from data.kit import BYTES, documents, opened, sequences_of, with_eos, write_jsonl

from kilnlm.data.sampling.batch import IGNORE_INDEX


def test_validation_sequences_count_each_target_once(tmp_path):
    texts = documents(40)
    with opened(val=[write_jsonl(tmp_path / "val.jsonl", texts)]) as corpus:
        (val,), (some,) = corpus.validation_sets(50, None).values(), corpus.validation_sets(50, 500).values()
        rows, targets = sequences_of(val.batch(range(len(val)))), val.batch(range(len(val))).targets
        assert (
            targets[targets != IGNORE_INDEX].tolist() == with_eos(texts)[1:]
            and targets[-1, -1] == IGNORE_INDEX
        )
        assert val.text_bytes() == len("".join(texts).encode()) - 1
        places = [rows.index(row) for row in sequences_of(some.batch(range(len(some))))]
        assert len(places) == 10 and np.ptp(np.diff(places)) <= 1 and places[-1] > 0.8 * len(rows)
        assert some.text_bytes() == BYTES.byte_lengths()[targets[places]].sum()
