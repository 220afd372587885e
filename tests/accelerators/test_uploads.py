"""`to_device` does not wait, and its result does not depend on what becomes of its source."""

from unittest.mock import patch

import numpy as np
import pytest
import stand_in
import torch

from kilnlm.runtime.accelerators import transfers


def upload_from_one_buffer(count, **limits):
    device = torch.accelerator.current_accelerator()
    buffer = np.zeros((2, 5), np.int64)
    torch.accelerator.synchronize()
    with patch.multiple(transfers, _kept_sources=[], **limits), stand_in.recording() as record:
        uploaded = []
        for value in range(count):
            buffer[:] = value
            uploaded.append(transfers.to_device(buffer, device))
        syncs, kept = len(record.syncs), len(transfers._kept_sources)
        return torch.stack(uploaded)[:, 1, 4].tolist(), syncs, kept


def test_an_upload_neither_waits_nor_needs_its_source(accelerator):
    (values, syncs, _), _ = accelerator.run(upload_from_one_buffer, 20)
    assert (values, syncs) == (list(range(20)), 0)


@pytest.mark.parametrize(
    "limit", [{"_MAX_KEPT_SOURCES": 8}, {"_MAX_KEPT_BYTES": 8 * 80}], ids=["count", "bytes"]
)
def test_a_mac_waits_before_it_drops_the_sources_that_it_keeps(mac, limit):
    assert mac.run(upload_from_one_buffer, 20, **limit)[0] == (list(range(20)), 2, 4)
