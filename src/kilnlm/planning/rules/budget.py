"""What a wall-clock budget buys: the tokens, and the model that learns most from them."""

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from kilnlm.config.values import parse_duration
from kilnlm.data.sampling.candidates import scored_ids
from kilnlm.data.source_files import BYTES_PER_TOKEN
from kilnlm.planning.data_probe import TOKENIZED_BYTES_PER_SECOND, CorpusSize
from kilnlm.planning.draft import Draft
from kilnlm.planning.rules import scaling, short_runs
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.training.budget_pace import max_epochs

if TYPE_CHECKING:  # `prepare` runs without torch, unless it is given a budget
    from kilnlm.planning.estimates.speed import Speed

_TRAINING_FRACTION = 0.92  # of the time left; the rest is evaluation, checkpoints and the report
_MIN_FRACTION_LEFT = 0.1  # a slow start shrinks the model only so far
_MAX_TOKENIZING_FRACTION = 0.1
_MIN_SURPLUS_TO_STREAM = 4  # times the text that the run needs
_ROUGH_VOCAB_SIZE = 2048  # until the tokenizer is chosen
# Repeats teach little after about 16 epochs (Muennighoff et al., 2023, arXiv 2305.16264).
_USEFUL_EPOCHS = 16
_MAX_PARAMETERS_PER_UNIQUE_TOKEN = 30


@dataclass(frozen=True)
class Budget:
    duration: str
    speed: "Speed"
    elapsed: float
    """Seconds on rank 0's clock, so that all ranks choose alike."""
    compile_seconds: float = 0
    """Still to come, before step 1."""

    def after(self, elapsed: float) -> "Budget":
        return replace(self, elapsed=elapsed)

    def refuse_if_spent(self) -> None:
        if self.elapsed > parse_duration(self.duration):
            raise UserError(
                f"Starting up and preparing the data took {console.format_duration(self.elapsed)}, which is "
                f"more than the budget of {self.duration}. The tokens are cached now: run it again, or give more time."
            )

    def rough_tokens(self, draft: Draft) -> float:
        """Before the tokenizer is chosen."""
        return self._tokens_at(draft, self._best_width(draft, _ROUGH_VOCAB_SIZE), _ROUGH_VOCAB_SIZE)

    def stream_if_large(self, draft: Draft, text_bytes: int) -> None:
        tokenizing_seconds = text_bytes / TOKENIZED_BYTES_PER_SECOND
        is_slow = tokenizing_seconds > _MAX_TOKENIZING_FRACTION * parse_duration(self.duration)
        needed_bytes = self.rough_tokens(draft) * BYTES_PER_TOKEN
        if is_slow and text_bytes > _MIN_SURPLUS_TO_STREAM * needed_bytes:
            draft.choose("data.stream", True, "tokenizing it all would take too much of the budget")

    def choose_width(self, draft: Draft, corpus: CorpusSize, vocab_size: int) -> float:
        """Returns the tokens that the budget buys at that width."""
        width = self._best_width(draft, vocab_size)
        if corpus.tokens and draft.shape.hidden_size is None:
            width = self._widen_for_small_data(draft, width, vocab_size, corpus.tokens)
        tokens = self._tokens_at(draft, width, vocab_size)
        if scaling.has_derived_shape(draft.config.model.arch):
            reason = f"{self.duration} here buys about {console.format_count(tokens)} tokens at this width"
            scaling.choose_width(draft, width, reason)
        return tokens

    def affordable_tokens(
        self, draft: Draft, width: int, flops_per_token: float, corpus: CorpusSize
    ) -> float:
        """From the real model's FLOPs."""
        tokens, epochs = self._flops_left(width) / flops_per_token, max_epochs(draft.config)
        if corpus.is_exact and corpus.tokens and tokens > epochs * corpus.tokens:
            console.say(f"The data is small for this budget, so the run ends early, after {epochs} epochs.")
            return epochs * corpus.tokens
        return max(tokens, 1.0)

    def _best_width(self, draft: Draft, vocab_size: int) -> int:
        def mismatch(width: int) -> float:
            tokens = self._tokens_at(draft, width, vocab_size)
            return scaling.size_mismatch(width, tokens / self.speed.tokens_per_parameter_factor(width))

        return draft.shape.hidden_size or min(scaling.WIDTHS, key=mismatch)

    def _widen_for_small_data(self, draft: Draft, width: int, vocab_size: int, unique_tokens: int) -> int:
        """Time that more epochs would waste goes into a wider model, up to a point."""
        for wider in scaling.WIDTHS:
            parameters = scaling.non_embedding_parameters(wider, scaling.default_depth(wider))
            too_many_epochs = self._tokens_at(draft, width, vocab_size) > _USEFUL_EPOCHS * unique_tokens
            if (
                wider > width
                and too_many_epochs
                and parameters <= _MAX_PARAMETERS_PER_UNIQUE_TOKEN * unique_tokens
            ):
                width = wider
        return width

    def _tokens_at(self, draft: Draft, width: int, vocab_size: int) -> float:
        depth = draft.shape.num_hidden_layers or scaling.default_depth(width)
        seq_len = draft.config.train.seq_len or scaling.default_seq_len(width)
        # 6 FLOPs for each weight, and 12 for each attended position and channel (PaLM, arXiv 2204.02311, appendix B).
        body = 6 * scaling.non_embedding_parameters(width, depth) + 12 * depth * width * seq_len
        head, flops = 6 * width * vocab_size, self._flops_left(width)
        samples = short_runs.softmax_samples(draft, flops / body, vocab_size, seq_len, head / (body + head))
        return flops / (body + 6 * width * scored_ids(vocab_size, seq_len, samples))

    def _flops_left(self, width: int) -> float:
        total = parse_duration(self.duration)
        seconds_left = max(total - self.elapsed - self.compile_seconds, _MIN_FRACTION_LEFT * total)
        return seconds_left * _TRAINING_FRACTION * self.speed.training_flops(width)
