import signal
import time
from pathlib import Path

import psutil
import pytest
from faulty import faulty_keys
from running import (
    losses,
    options,
    started,
    wait_for_step,
)

from kilnlm.runs.checkpoints import list_checkpoints


@pytest.mark.parametrize(("name", "devices"), [("SIGINT", 2), ("SIGTERM", 1), ("SIGUSR1", 1)])
def test_a_signal_saves_and_stops(tiny, name, devices):
    with started("train", *options(tiny | {"train.steps": 10**5, "devices": devices})) as process:
        wait_for_step(tiny["out"], 3, process)
        process.send_signal(getattr(signal, name))
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 75 and f"kilnlm resume {tiny['out']}" in said and "Traceback" not in said
    (last,) = list_checkpoints(Path(tiny["out"], "checkpoints"))
    assert last.step == len(losses(tiny["out"])) and not last.find_damage()


def test_a_second_ctrl_c_stops_at_once(tmp_path):
    keys = faulty_keys(tmp_path, "hang")
    with started("train", *options(keys)) as process:
        wait_for_step(keys["out"], 13, process)
        time.sleep(0.3)
        for _ in range(2):
            process.send_signal(signal.SIGINT)
            time.sleep(0.2)
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 130 and "Traceback" not in said


@pytest.mark.parametrize("trouble", ["dead", "stuck"])
def test_a_lost_rank_ends_the_job_with_a_message(tiny, trouble):
    with started(
        "train", *options(tiny | {"train.steps": 10**5, "devices": 2, "train.timeout": "8s"})
    ) as process:
        wait_for_step(tiny["out"], 3, process)
        ranks = psutil.Process(process.pid).children()
        ranks[1].kill() if trouble == "dead" else ranks[1].suspend()
        said = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and "Traceback" not in said
    assert ("was killed by SIGKILL" if trouble == "dead" else "gave no answer for 8s") in said
    assert not any(rank.is_running() for rank in ranks)
