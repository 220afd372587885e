"""Rows that are tokenised already: `input_ids`, perhaps with `labels` and `attention_mask`."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from kilnlm.data.readers.fields import IDS
from kilnlm.data.readers.place import Place
from kilnlm.data.readers.records import Skipped, TokenRow
from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.runtime.errors import UserError

COLUMNS = (IDS, "labels", "attention_mask")


def _integers(values: Any) -> NDArray[np.int64] | None:
    try:
        array = np.asarray(values)
    except ValueError:  # ragged
        return None
    if array.ndim == 2 and len(array) == 1:  # a tokenizer's batch of one
        array = array[0]
    if array.ndim != 1 or (array.size and array.dtype.kind not in "iub"):
        return None
    return array.astype(np.int64)


def token_row(row: Mapping[str, Any], place: Place) -> TokenRow | Skipped:
    # A single number under `labels` is a class, and not a target for each id.
    arrays = {key: _integers(row[key]) for key in COLUMNS if isinstance(row.get(key), list | np.ndarray)}
    ids, labels, mask = map(arrays.get, COLUMNS)
    if ids is None or any(array is None for array in arrays.values()):
        return place.bad("ids that are not a list of whole numbers")
    if labels is not None and len(labels) == len(ids) - 1:
        _refuse_shifted(ids, np.append(labels, IGNORE_INDEX), place)
    if any(array is not None and len(array) != len(ids) for array in (labels, mask)):
        return place.bad("labels or mask not as long as the ids")
    if mask is not None:
        ids, labels = ids[mask != 0], None if labels is None else labels[mask != 0]
    if (ids < 0).any():
        return place.bad("negative ids")
    if labels is None:
        return TokenRow(ids, None)
    counted = labels != IGNORE_INDEX
    if (labels != ids)[counted].any():
        _refuse_shifted(ids, labels, place)
        raise UserError(
            f"The labels at {place} differ from the input_ids. Each label must be its own id, or {IGNORE_INDEX} "
            "where it does not count. Mend the labels, or remove the column."
        )
    return TokenRow(ids, counted)


def _refuse_shifted(ids: NDArray[np.int64], labels: NDArray[np.int64], place: Place) -> None:
    counted = labels[:-1] != IGNORE_INDEX
    if counted.any() and (labels[:-1] == ids[1:])[counted].all():
        raise UserError(
            f"The labels at {place} are already shifted: each is the next id. kilnlm shifts them itself, "
            f"so store labels equal to input_ids ({IGNORE_INDEX} where they do not count), or remove the column."
        )
