"""The launcher, over real processes that stand in for ranks. tests/training/ has it over ranks that train."""

import os
import sys
import textwrap

import pytest

from kilnlm import KilnError, Stopped, UserError
from kilnlm.runtime import clock, notices
from kilnlm.runtime.launch import (
    Placement,
    find_placement,
    is_slurm_task,
    launch,
    ranks_to_launch,
    ranks_to_start,
    warn_about_idle_gpus,
)

SLURM_STEP = {
    "SLURM_JOB_ID": "12345",
    "SLURM_PROCID": "9",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "15",
    "SLURM_STEP_NUM_NODES": "2",
    "SLURM_STEP_NODELIST": "gpu[07-09,12],big1",
}
TORCHRUN = {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "1", "LOCAL_WORLD_SIZE": "4"}
RANK_PRELUDE = """
import os, signal, sys, time
from kilnlm.runtime import clock, errors, launch
rank = launch.find_placement().rank
def fail(error):
    launch.report_to_launcher(error)
    sys.exit(error.exit_status)
"""


@pytest.mark.parametrize(
    ("environment", "expected"),
    [
        ({}, None),
        ({"SLURM_JOB_ID": "12345", "SLURM_PROCID": "0", "SLURM_NTASKS": "16"}, None),
        (SLURM_STEP, Placement(9, 15, 1, 8, "tcp://gpu07:22345")),
        (SLURM_STEP | {"MASTER_ADDR": "head", "MASTER_PORT": "99"}, Placement(9, 15, 1, 8, "tcp://head:99")),
        (SLURM_STEP | TORCHRUN, Placement(5, 8, 1, 4, "env://")),
    ],
    ids=["alone", "batch script", "srun", "srun with an address", "torchrun under srun"],
)
def test_placement_is_read_from_the_environment(environment, expected, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        assert find_placement() == expected


ONE_TASK_A_NODE = SLURM_STEP | {"SLURM_PROCID": "1", "SLURM_LOCALID": "0", "SLURM_STEP_NUM_TASKS": "2"}
TWO_TASKS_A_NODE = ONE_TASK_A_NODE | {"SLURM_STEP_NUM_TASKS": "4"}
UNDER_TORCHRUN = TORCHRUN | {"TORCHELASTIC_ERROR_FILE": "launch/attempt_0/1/error.json"}


@pytest.mark.parametrize(
    ("environment", "visible_gpus", "devices", "expected"),
    [
        ({}, 4, None, 4),
        ({}, 0, 2, 2),
        (ONE_TASK_A_NODE, 4, None, 4),
        (ONE_TASK_A_NODE, 4, 2, 2),
        (ONE_TASK_A_NODE, 1, 2, 1),
        (ONE_TASK_A_NODE, 0, 2, 1),
        (SLURM_STEP, 8, 8, 1),
        (ONE_TASK_A_NODE | TORCHRUN, 4, None, 1),
        (ONE_TASK_A_NODE | {"RANK": "1", "WORLD_SIZE": "2"}, 4, None, 1),
    ],
)
def test_a_process_starts_its_nodes_ranks_unless_another_has(
    environment, visible_gpus, devices, expected, monkeypatch
):
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible_gpus)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        assert ranks_to_launch(devices, "auto") == expected


@pytest.mark.parametrize(("world_size", "expected"), [("4", True), ("8", False)])
def test_a_task_whose_script_sets_torchruns_variables_is_still_a_task(world_size, expected, monkeypatch):
    """Slurm may show such a task only its own GPU. With more ranks than tasks, they would share it."""
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", TWO_TASKS_A_NODE | {"RANK": "1", "WORLD_SIZE": world_size})
        assert is_slurm_task() == expected


@pytest.mark.parametrize(
    ("environment", "visible_gpus", "devices", "advice"),
    [
        (SLURM_STEP, 8, None, None),
        (SLURM_STEP | {"SLURM_GPUS_PER_TASK": "1"}, 1, None, None),
        (TWO_TASKS_A_NODE, 8, None, "Only 2 of this node's 8 GPUs will train. Give srun --ntasks-per-node=1"),
        (TWO_TASKS_A_NODE, 8, 2, None),
        (TWO_TASKS_A_NODE | {"SLURM_GPUS_PER_TASK": "h100:2"}, 2, None, "--gpus-per-task=4"),
        (ONE_TASK_A_NODE | UNDER_TORCHRUN, 8, 8, "--nproc-per-node=8"),
        (ONE_TASK_A_NODE | UNDER_TORCHRUN, 4, None, None),
        ({"SLURM_JOB_NUM_NODES": "4"}, 1, None, "has 4 nodes, and only this one trains"),
        ({}, 8, 1, None),
    ],
)
def test_idle_gpus_get_a_warning_with_the_fix(environment, visible_gpus, devices, advice, monkeypatch):
    monkeypatch.setattr("torch.cuda.device_count", lambda: visible_gpus)
    with monkeypatch.context() as patch:
        patch.setattr(os, "environ", environment)
        warn_about_idle_gpus(find_placement() or Placement(), devices)
    assert [advice in notice.text for notice in notices.collected()] == ([True] if advice else [])


@pytest.fixture
def launch_two(tmp_path, monkeypatch):
    """Launches two ranks that run this code in place of kilnlm."""

    def launch_ranks(code):
        (tmp_path / "rank.py").write_text(RANK_PRELUDE + textwrap.dedent(code))
        interpreter = tmp_path / "python"
        interpreter.write_text(f'#!/bin/sh\nexec "{sys.executable}" "{tmp_path}/rank.py" "$@"\n')
        interpreter.chmod(0o755)
        monkeypatch.setattr(sys, "executable", str(interpreter))
        launch("train", 2, "seed: 7\n")

    return launch_ranks


def test_ranks_get_their_place_the_config_and_the_command_s_start(launch_two):
    launch_two(f"""
        place = launch.find_placement()
        assert (place.size, place.local_size, place.local_rank) == (2, 2, rank)
        assert sys.argv[-2] == "train" and open(sys.argv[-1]).read() == "seed: 7\\n"
        clock.start()
        assert clock.started() == {clock.started()}
    """)


def test_a_nodes_only_slurm_task_starts_its_part_of_the_job(launch_two, monkeypatch):
    for name, value in ONE_TASK_A_NODE.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("GLOO_SOCKET_IFNAME")
    with pytest.raises(UserError, match="From rank 3"):
        launch_two("""
            assert launch.find_placement() == launch.Placement(rank, 4, rank - 2, 2, "tcp://gpu07:22345")
            assert "GLOO_SOCKET_IFNAME" not in os.environ and launch.ranks_to_launch(2, "cpu") == 1
            if rank == 3:
                fail(errors.UserError("From rank 3."))
        """)


def test_the_cause_is_shown_and_not_the_lost_contact_that_follows_it(launch_two, monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.launch._GRACE_SECONDS", 60)
    with pytest.raises(UserError, match=r"^The cause\.$"):
        launch_two("fail(errors.UserError('The cause.') if rank else errors.KilnError(launch.LOST_CONTACT))")


def test_a_dead_rank_is_named_and_ends_the_others(launch_two, tmp_path, monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.launch._GRACE_SECONDS", 0)
    with pytest.raises(KilnError, match="Rank 1 was killed by SIGKILL"):
        launch_two(f"""
            if rank == 1:
                os.kill(os.getpid(), signal.SIGKILL)
            time.sleep(30)
            open({str(tmp_path / "survived")!r}, "w")
        """)
    assert not (tmp_path / "survived").exists()


def test_a_rank_that_has_saved_does_not_cut_another_s_save_short(launch_two, tmp_path, monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.launch._GRACE_SECONDS", 0)
    with pytest.raises(Stopped, match="Saved"):
        launch_two(f"""
            if rank == 1:
                time.sleep(0.5)
                open({str(tmp_path / "saved")!r}, "w")
            fail(errors.Stopped("Saved."))
        """)
    assert (tmp_path / "saved").exists()


def test_windows_gets_one_rank(monkeypatch):
    monkeypatch.setattr("kilnlm.runtime.system.host.is_windows", lambda: True)
    monkeypatch.setattr("torch.cuda.device_count", lambda: 2)
    assert ranks_to_start(None, "auto") == 1
    with pytest.raises(UserError, match="--devices 1"):
        launch("prepare", 2, "")
