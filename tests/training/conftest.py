import pytest

from kilnlm.training.engine import Engine


@pytest.fixture
def seen(monkeypatch):
    """The batches of the training steps."""
    batches, forward_backward = [], Engine.forward_backward

    def recording(self, micro_batches, *arguments, **options):
        batches.extend(batch for _, batch in micro_batches)
        return forward_backward(self, micro_batches, *arguments, **options)

    monkeypatch.setattr(Engine, "forward_backward", recording)
    return batches
