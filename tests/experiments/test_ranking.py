from types import SimpleNamespace

import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ttest_ind

from kilnlm.experiments.ranking import rank


def ranked(losses_by_lr):
    def history(loss):
        return SimpleNamespace(
            model_scores={"val_loss": loss}, evaluations=[], record=SimpleNamespace(content={})
        )

    settings = [{"optim.lr": lr} for lr in losses_by_lr]
    return rank(
        settings, [[]] * len(settings), [list(map(history, losses)) for losses in losses_by_lr.values()]
    )


SEEDS = st.lists(st.integers(0, 100), min_size=2, max_size=5, unique=True)


@given(SEEDS, SEEDS, st.integers(0, 150))
def test_within_noise_is_scipys_t_test(first, second, shift):
    second = [loss + shift for loss in second]
    result = ranked({1: first, 2: second})
    is_noise = ttest_ind(first, second).pvalue >= 0.05
    assert (
        result["rows"][1]["within_noise"]
        == is_noise
        == any("seeds' noise" in note for note in result["notes"])
    )


@pytest.mark.parametrize(
    ("losses", "edge"),
    [
        ({1: [3], 2: [2], 4: [3]}, None),
        ({1: [2], 2: [3], 4: [4]}, "lowest"),
        ({1: [4], 2: [3], 4: [2]}, "highest"),
        ({1: [4], 2: [3], 4: []}, None),
        ({0: [2], 2: [3]}, None),
    ],
)
def test_the_edge_of_the_grid(losses, edge):
    result = ranked(losses)
    assert [edge in warning for warning in result["warnings"]] == [True] * bool(edge)
    assert "With one seed" in result["notes"][0]
