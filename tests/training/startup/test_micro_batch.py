import pytest
from running import TINY, in_ranks, losses, stopped
from torch.nn.attention import SDPBackend, sdpa_kernel

from kilnlm.runs.folder import RunFolder


def micro_batch_size(run):
    return RunFolder(run).config().train.micro_batch_size


@pytest.fixture(scope="module")
def on_two_ranks(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cramped")
    keys = TINY | {"data": str(corpus), "train.parallel": "fsdp", "train.timeout": "30s", "train.steps": 2}
    halved = keys | {"train.batch_size": 16}
    # Weights as large as the activations, which then take over their addresses.
    deep = halved | {"model.num_hidden_layers": 6, "train.stop_at_step": 1}
    jobs = {
        "forward": halved,
        "backward": halved,
        "untried": halved | {"train.micro_batch_size": 2},
        "sharded": deep,
        "replicated": deep | {"train.parallel": "ddp"},
    }
    jobs = [job | {"out": str(folder / name)} for name, job in jobs.items()]
    in_ranks(2, jobs, folder / "ranks", "cramped_rank.py")
    return folder


@pytest.mark.parametrize("failing_pass", ["forward", "backward"])
def test_a_sharded_run_halves_when_one_rank_alone_runs_out_of_memory(on_two_ranks, failing_pass):
    assert micro_batch_size(on_two_ranks / failing_pass) == 2
    assert losses(on_two_ranks / failing_pass) == losses(on_two_ranks / "untried")


def test_sharding_hides_no_activations_from_the_trial(on_two_ranks):
    sharded, replicated = ((on_two_ranks / f"{name}.bytes").read_text() for name in ("sharded", "replicated"))
    assert float(sharded) == float(replicated) > 0


def test_attention_s_quadratic_memory_is_not_extrapolated_as_linear(tiny, monkeypatch):
    """A sequence's attention matrices take 2 layers x 4 heads x 512 x 512 x 4 bytes, which is 8.4 MB."""
    monkeypatch.setattr("kilnlm.runtime.devices.free_memory", lambda *_: 65_000_000)
    with sdpa_kernel(SDPBackend.MATH):
        stopped(tiny | {"train.seq_len": 512, "train.batch_size": 8, "train.precision": "bf16"}, 1)
    assert 2 <= micro_batch_size(tiny["out"]) <= 4
