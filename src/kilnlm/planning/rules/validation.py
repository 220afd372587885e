"""How much is scored and how often, the prompt of the samples, and which checkpoint becomes the model."""

import math

from kilnlm.config.schema import is_chat_fine_tuning
from kilnlm.config.values import parse_duration
from kilnlm.data.readers.synthetic import is_copy_paste
from kilnlm.planning.data_probe import DataProbe
from kilnlm.planning.draft import Draft, round_significant
from kilnlm.planning.rules.run_length import RunLength
from kilnlm.runtime.errors import UserError

_MIN_TOKENS = 260_000
_MAX_TOKENS = 1e7
_RUN_TOKENS_PER_SCORED_TOKEN = 200
# Under a budget, each token that is scored is taken from training, so the minimum gives way.
_MIN_TOKENS_UNDER_BUDGET = 8192
_RUN_TOKENS_PER_SCORED_TOKEN_UNDER_BUDGET = 50

# A forward pass costs a third of a step, so ten training tokens for each one scored cost 3%.
_TRAINED_TOKENS_PER_SCORED_TOKEN = 10
_MAX_EVALUATIONS = 20
_MIN_INTERVAL_STEPS = 10
# A sample is decoded a token at a time, which takes about a fifth of a second however fast the device is.
_MIN_INTERVAL_SECONDS = 10
_MIN_EVALUATIONS_UNDER_BUDGET = 4

_OVERFITTING_EPOCHS = 2
_FINE_TUNING_REPEATS = 1.5  # epochs
_PROMPT_WORDS = 4
_MAX_PROMPT_CHARS = 40


def choose_evaluation(draft: Draft, probe: DataProbe, length: RunLength, scoring_cost: float) -> int:
    """Returns the tokens that each evaluation scores. The full softmax has `scoring_cost` times training's FLOPs."""
    config = draft.config
    max_tokens = draft.choose(
        "eval.max_tokens", _tokens_to_score(draft, length, scoring_cost), "enough for a steady figure"
    )
    validation = probe.measure_validation(length.seq_len, max_tokens)

    affordable = math.ceil(
        _TRAINED_TOKENS_PER_SCORED_TOKEN * scoring_cost * validation.tokens / length.batch_tokens
    )
    evaluations: float = _MAX_EVALUATIONS
    if config.budget:
        intervals = parse_duration(config.budget) / _MIN_INTERVAL_SECONDS
        evaluations = min(evaluations, max(intervals, _MIN_EVALUATIONS_UNDER_BUDGET))
    interval = round_significant(max(affordable, length.steps / evaluations, _MIN_INTERVAL_STEPS))
    if (
        is_chat_fine_tuning(config)
        and length.epochs >= _FINE_TUNING_REPEATS
        and interval > length.steps / length.epochs
    ):
        draft.choose("eval.every", math.ceil(length.steps / length.epochs), "the best epoch is kept")
    draft.choose("eval.every", int(interval), "keeps evaluation to about 3% of the time")

    sources = config.data.val or config.data.train
    if config.data.train and all(is_copy_paste(source.path) for source in sources):
        draft.choose("eval.by_distance", True, "the data is the copy-paste task")
    words = validation.opening_text.split()[:_PROMPT_WORDS]
    prompt = " ".join(words)[:_MAX_PROMPT_CHARS].replace("\ufffd", "")  # a cut may fall inside a character
    if prompt and not config.eval.by_distance:
        draft.choose("log.prompts", [prompt], "the start of the validation text")
    if validation.user_messages:
        draft.choose("log.prompts", list(validation.user_messages), "from held-out conversations")

    has_validation = validation.tokens > 0 and bool(config.data.val or config.data.val_fraction)
    _choose_export(draft, length, has_validation)
    return validation.tokens


def _tokens_to_score(draft: Draft, length: RunLength, scoring_cost: float) -> int:
    minimum: float = _MIN_TOKENS
    if draft.config.budget:
        affordable = length.target_tokens / _RUN_TOKENS_PER_SCORED_TOKEN_UNDER_BUDGET / scoring_cost
        minimum = min(minimum, max(_MIN_TOKENS_UNDER_BUDGET, affordable))
    tokens = max(length.tokens / _RUN_TOKENS_PER_SCORED_TOKEN, minimum)
    return int(round_significant(min(tokens, _MAX_TOKENS)))


def _choose_export(draft: Draft, length: RunLength, has_validation: bool) -> None:
    if not has_validation:
        if draft.choose("checkpoint.export", "last", "there is no validation data") == "best":
            raise UserError(
                "checkpoint.export is best, but there is no validation data. Give --val, or a data.val_fraction."
            )
    elif is_chat_fine_tuning(draft.config) and length.epochs >= _FINE_TUNING_REPEATS:
        draft.choose("checkpoint.export", "best", "fine-tuning soon overfits")
    elif draft.config.budget and length.epochs > _OVERFITTING_EPOCHS:
        draft.choose("checkpoint.export", "best", "repeated data may be overfitted")
    elif draft.config.budget:
        draft.choose("checkpoint.export", "best", "a pause or a slowdown may cut the schedule short")
    else:
        draft.choose("checkpoint.export", "last", "the schedule ends at its best")
