"""The shapes of micro batch that a run keeps for long enough to repay a graph, compiled or captured."""

from kilnlm.config.resolved import ResolvedTrain
from kilnlm.data.sampling.prefetch import even_micro_batch_size
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.training.optim.schedules import warmup_seq_len

# On each rank. A shorter sequence-length warm-up, as the default one is, ends sooner than its graphs would compile.
_MIN_WARMUP_TOKENS_TO_COMPILE = 1e8


def static_shapes(train: ResolvedTrain, ranks: int, progress: float, steps: int) -> list[tuple[int, int]]:
    """As (sequences, seq_len), in the order in which the rest of the run meets them."""
    sequences_per_rank = ceil_div(train.batch_size, ranks)
    tokens = even_micro_batch_size(sequences_per_rank, train.micro_batch_size) * train.seq_len
    warmup_tokens = train.context_warmup * steps * sequences_per_rank * train.seq_len
    lengths = [train.seq_len]
    if train.compile and warmup_tokens >= _MIN_WARMUP_TOKENS_TO_COMPILE:
        while lengths[0] > warmup_seq_len(train, progress):
            lengths.insert(0, lengths[0] // 2)
    return [(tokens // length, length) for length in lengths]
