"""The tokens of a run, its global batch and its steps."""

import math
from dataclasses import dataclass

from kilnlm.planning.data_probe import CorpusSize
from kilnlm.planning.draft import Draft
from kilnlm.runtime import console
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError

# Tokens per batch, as power laws in the tokens of the run: (run, batch, exponent).
_SMALL_RUN_LAW = (1e6, 1800, 0.45)  # tuned on laptop-sized runs
_MEDIUM_RUN_LAW = (2.5e9, 2**19, 0.8)  # bridges to nanochat's reference point
_LARGE_RUN_LAW = (2.5e9, 2**19, 0.383)  # nanochat's, after Bergsma et al., 2025, arXiv 2505.13738
_MIN_BATCH_TOKENS = 512

# Only to size the model, where the run is given in steps and the batch is still open.
_GUESSED_SEQ_LEN = 256
_GUESSED_BATCH_TOKENS = (1024, 2**19)


@dataclass(frozen=True)
class RunLength:
    seq_len: int
    batch_size: int
    steps: int
    """An estimate under a budget or for a stream."""
    epochs: float
    target_tokens: float
    """What the run was sized for, before it was cut into whole steps."""
    sequences_per_epoch: int | None

    @property
    def batch_tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def tokens(self) -> int:
        return self.steps * self.batch_tokens


def expected_tokens(draft: Draft, corpus: CorpusSize) -> float:
    """For a run without a budget. A guess where that depends on a batch size that is still open."""
    train = draft.config.train
    if train.tokens:
        return train.tokens
    if train.steps and train.batch_size:
        return train.steps * train.batch_size * (train.seq_len or _GUESSED_SEQ_LEN)
    if train.steps:
        smallest, largest = _GUESSED_BATCH_TOKENS
        return train.steps * max(smallest, min(train.steps, largest))
    if corpus.tokens is None:
        raise UserError("The size of the streamed data is unknown. Give --train.tokens or --train.steps.")
    return corpus.tokens * draft.choose("train.epochs", 1.0, "no length was given")


def choose_batch_and_steps(
    draft: Draft, tokens: float, seq_len: int, sequences_per_epoch: int | None, corpus: CorpusSize
) -> RunLength:
    train = draft.config.train
    batch_size = _choose_batch_size(draft, tokens, seq_len, sequences_per_epoch)
    if train.tokens:
        _choose_steps(draft, ceil_div(train.tokens, batch_size * seq_len), "train.tokens")
    elif train.epochs and sequences_per_epoch:
        sequences = math.ceil(train.epochs * sequences_per_epoch)
        _choose_steps(draft, ceil_div(sequences, batch_size), "train.epochs")
    # Under a budget, or for epochs over a stream, train.steps stays None and the pace decides as the run goes.
    steps = train.steps or math.ceil(tokens / (batch_size * seq_len))

    if sequences_per_epoch:
        epochs = steps * batch_size / sequences_per_epoch
    elif train.epochs:
        epochs = train.epochs
    else:
        epochs = tokens / corpus.tokens if corpus.tokens else 1.0
    if epochs > 1 and not train.epochs:
        about = "about " if draft.config.budget or not sequences_per_epoch else ""
        console.say(f"The run repeats its data: {about}{epochs:.3g} epochs.")
    return RunLength(seq_len, batch_size, steps, epochs, tokens, sequences_per_epoch)


def _batch_tokens(run_tokens: float) -> float:
    def follow(law: tuple[float, float, float]) -> float:
        reference_run, reference_batch, exponent = law
        return reference_batch * (run_tokens / reference_run) ** exponent

    # The medium and large laws cross at their reference point, so the lower of them applies on each side.
    at_scale = min(follow(_MEDIUM_RUN_LAW), follow(_LARGE_RUN_LAW))
    return max(_MIN_BATCH_TOKENS, follow(_SMALL_RUN_LAW), at_scale)


def _choose_batch_size(draft: Draft, tokens: float, seq_len: int, sequences_per_epoch: int | None) -> int:
    ideal = _batch_tokens(tokens) / seq_len
    multiple = 2 ** max(0, math.floor(math.log2(ideal)) - 1)  # gives 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
    batch_size = max(1, round(ideal / multiple) * multiple)
    if sequences_per_epoch:
        batch_size = min(batch_size, sequences_per_epoch)
    reason = f"{console.format_count(batch_size * seq_len)} tokens per step, from the run's length"
    batch_size = draft.choose("train.batch_size", batch_size, reason)
    if sequences_per_epoch is not None and sequences_per_epoch < batch_size:
        raise UserError(
            f"The training data makes {sequences_per_epoch} sequences of {seq_len} tokens, less than one batch "
            f"of {batch_size}. Lower train.batch_size or train.seq_len, or give more data."
        )
    return batch_size


def _choose_steps(draft: Draft, steps: int, source_key: str) -> None:
    chosen = draft.choose("train.steps", steps, f"from {source_key}")
    if chosen != steps:
        raise UserError(f"train.steps is {chosen}, but {source_key} makes {steps}. Remove one of the two.")
