import pytest
from running import TINY, in_ranks, losses, stopped
from torch.nn.attention import SDPBackend, sdpa_kernel

from kilnlm.runs.folder import RunFolder
from kilnlm.training.engine import Engine


def micro_batch_size(run):
    return RunFolder(run).config().train.micro_batch_size


@pytest.fixture(scope="module")
def on_two_ranks(corpus, tmp_path_factory):
    folder = tmp_path_factory.mktemp("cramped")
    keys = TINY | {"data": str(corpus), "train.parallel": "fsdp", "train.timeout": "30s", "train.steps": 2}
    halved = keys | {"train.batch_size": 16}
    # Weights as large as the activations, whose addresses those then take over.
    deep = keys | {"model.hidden_size": 64, "model.num_hidden_layers": 12, "train.batch_size": 128}
    deep |= {"train.stop_at_step": 1, "model.num_key_value_heads": 4, "model.intermediate_size": 64}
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
    sharded, replicated = (micro_batch_size(on_two_ranks / name) for name in ("sharded", "replicated"))
    assert 1 < replicated <= sharded <= 1.25 * replicated < 64


def test_attention_s_quadratic_memory_is_not_extrapolated_as_linear(tiny, monkeypatch):
    """A sequence's attention matrices take 2 layers x 4 heads x 512 x 512 x 4 bytes, which is 8.4 MB."""
    tried, dry_run = [], Engine.dry_run

    def recording(engine, batch_size, seq_len):
        tried.append(batch_size)
        dry_run(engine, batch_size, seq_len)

    monkeypatch.setattr(Engine, "dry_run", recording)
    monkeypatch.setattr("kilnlm.runtime.devices.free_memory", lambda *_: 65_000_000)
    with sdpa_kernel(SDPBackend.MATH):
        stopped(tiny | {"train.seq_len": 512, "train.batch_size": 8, "train.precision": "bf16"}, 1)
    assert 2 <= max(tried) <= 4
