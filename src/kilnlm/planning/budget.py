"""What a wall-clock budget buys: the tokens, and the model that learns most from them."""

import math

from kilnlm.config.values import seconds
from kilnlm.planning import sizes
from kilnlm.planning.choices import Choices
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError
from kilnlm.training.budget_pace import MOST_EPOCHS

TOKENISING_BYTES_A_SECOND = 20e6
_TRAINING_SHARE = 0.92  # of the time left; the rest is evaluation, saving and the report
_GOOD_EPOCHS = 16
_MOST_PARAMETERS_A_TOKEN = 30


def _compute(choices: Choices, width: int) -> float:
    assert choices.speed is not None
    allowance = seconds(choices["budget"])
    return max(allowance - choices.elapsed, allowance / 10) * _TRAINING_SHARE * choices.speed.flops(width)


def _tokens_at(choices: Choices, width: int, vocab_size: int) -> float:
    depth = choices["model.num_hidden_layers"] or sizes.usual_depth(width)
    length = choices["train.seq_len"] or sizes.usual_seq_len(width)
    return _compute(choices, width) / (6 * width * (12 * depth * width + vocab_size + 2 * depth * length))


def _best_width(choices: Choices, vocab_size: int) -> int:
    def misfit(width: int) -> float:
        tokens = _tokens_at(choices, width, vocab_size)
        return abs(math.log(sizes.hidden_parameters(width) / sizes.parameters_for(tokens)))

    return choices["model.hidden_size"] or min(sizes.WIDTHS, key=misfit)


def rough_tokens(choices: Choices) -> float:
    """Before the tokenizer is chosen."""
    return _tokens_at(choices, _best_width(choices, 2048), 2048)


def stream_if_large(choices: Choices, text_bytes: int | None) -> None:
    if not text_bytes or text_bytes / TOKENISING_BYTES_A_SECOND > seconds(choices["budget"]) / 10:
        needed = rough_tokens(choices) * sizes.BYTES_PER_TOKEN
        if not text_bytes or text_bytes > 4 * needed:
            choices.fill("data.stream", True, "tokenising it all would take too much of the budget")


def choose_width(choices: Choices, supply: sizes.Supply) -> float:
    """Returns the tokens that the budget is expected to buy at that width."""
    vocab_size = choices["model.vocab_size"]
    width = _best_width(choices, vocab_size)
    # Time that small data cannot use in more epochs goes into a wider model, up to a point.
    data = 0 if choices["model.hidden_size"] else supply.tokens or 0
    for wider in (
        one for one in sizes.WIDTHS if sizes.hidden_parameters(one) <= _MOST_PARAMETERS_A_TOKEN * data
    ):
        if wider > width and _tokens_at(choices, width, vocab_size) > _GOOD_EPOCHS * data:
            width = wider
    tokens = _tokens_at(choices, width, vocab_size)
    reason = f"{choices['budget']} here buys about {console.count(tokens)} tokens at this width"
    sizes.fill_width(choices, width, reason)
    return tokens


def affordable_tokens(choices: Choices, supply: sizes.Supply, flops_per_token: float, width: int) -> float:
    if choices.is_new and choices.elapsed > seconds(choices["budget"]):
        raise UserError(
            f"Starting up and preparing the data took {console.duration(choices.elapsed)}, which is more than the "
            f"budget of {choices['budget']}. The tokens are cached now: run it again, or give more time."
        )
    tokens = _compute(choices, width) / flops_per_token
    if supply.exact and supply.tokens and tokens > MOST_EPOCHS * supply.tokens:
        console.say(f"The data is small for this budget, so the run ends early, after {MOST_EPOCHS} epochs.")
        return MOST_EPOCHS * supply.tokens
    return max(tokens, 1.0)
