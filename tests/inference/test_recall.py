import numpy as np
import torch

from kilnlm.data.sampling.batch import IGNORE_INDEX, Batch
from kilnlm.inference.recall import RecallAccuracy
from kilnlm.runtime.distributed import World


def test_accuracy_is_split_by_distance_and_at_the_attentions_reach(counter):
    model = counter(10)
    model.reach = 1
    inputs = np.zeros((4, 3), np.int64)  # so every prediction is 1
    skip = IGNORE_INDEX
    targets = np.array([[skip, skip, 1], [skip, 1, 1], [skip, 1, 5], [skip, skip, skip]])
    recall = RecallAccuracy(model, World(torch.device("cpu")))
    recall.add(Batch(inputs, targets, np.full(4, 3), None))
    assert recall.compute() == {
        "accuracy": 4 / 5,
        "exact_match": 2 / 3,
        "accuracy_beyond_reach": 3 / 4,
        "exact_match_beyond_reach": 1 / 2,
        "by_distance": {
            "1": {"accuracy": 1, "exact_match": 1},
            "2": {"accuracy": 3 / 4, "exact_match": 1 / 2},
        },
    }
