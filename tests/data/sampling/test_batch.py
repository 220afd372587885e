import numpy as np

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch

PAD = IGNORE_INDEX
BATCH = Batch(
    inputs=np.array([[1, 2, 3, 0], [5, 0, 0, 0]]),
    targets=np.array([[2, 3, 4, PAD], [6, PAD, PAD, PAD]]),
    lengths=np.array([3, 1]),
    documents=np.array([[0, 0, 1, 1], [0, 0, 0, 0]]),
)


def test_trimming_drops_only_what_is_padding_in_every_sequence():
    trimmed = BATCH.trimmed()
    assert trimmed.inputs.tolist() == [[1, 2, 3], [5, 0, 0]]
    assert trimmed.targets.tolist() == [[2, 3, 4], [6, PAD, PAD]]
    assert trimmed.documents.tolist() == [[0, 0, 1], [0, 0, 0]]


def test_shorter_sequences_keep_each_input_with_its_target():
    split = BATCH.split_sequences(2)
    assert split.inputs.tolist() == [[1, 2], [3, 0], [5, 0], [0, 0]]
    assert split.targets.tolist() == [[2, 3], [4, PAD], [6, PAD], [PAD, PAD]]
    assert split.lengths.tolist() == [2, 1, 1, 0]
    assert split.documents.tolist() == [[0, 0], [1, 1], [0, 0], [0, 0]]
