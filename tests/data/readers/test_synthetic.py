import pytest

from kilnlm.data.readers.synthetic import CopyPaste


@pytest.mark.parametrize(("validation", "symbols"), [(False, [[8, 8], [3, 9, 4]]), (True, [[9], [6, 8, 4]])])
def test_copy_paste_rows_are_fixed_and_only_the_copy_has_a_loss(validation, symbols):
    task = CopyPaste("copy-paste:symbols=8,max-len=3,rows=2", validation=validation)
    for row, original in zip(task.records(), symbols, strict=True):
        assert row.ids.tolist() == [*original, 2, *original]
        assert row.loss_mask.tolist() == [False] * (len(original) + 1) + [True] * len(original)
    assert task.size == 40
    assert task.stamp == f'copy-paste {{"symbols":8,"min_len":1,"max_len":3,"rows":2,"seed":0}} {validation}'
