"""The tokenizer, the model's shape, the batch and the number of steps, from the data and the run's length."""

import math
from dataclasses import dataclass

from kilnlm.planning.choices import Choices
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

WIDTHS = (
    64,
    96,
    128,
    160,
    192,
    256,
    320,
    384,
    512,
    640,
    768,
    *range(1024, 2048, 256),
    *range(2048, 8193, 512),
)
BYTES_PER_TOKEN = 4


@dataclass(frozen=True)
class Supply:
    """What is known of the training data."""

    tokens: int | None
    """Exact, or for a stream an estimate."""
    exact: bool
    longest_sequence: int | None = None
    """Under the `rows` layout."""


def rounded(value: float, digits: int = 2) -> float:
    return float(f"{value:.{digits}g}")


def choose_tokenizer(choices: Choices, text_bytes: int | None, tokens: float | None) -> None:
    """A token needs many occurrences to be learnt, so the vocabulary grows with the root of the text trained on."""
    amounts = {
        f"{console.size(text_bytes or 0)} of text": text_bytes,
        f"{console.count(tokens or 0)} tokens": 64 * (tokens or 0),
    }
    amount, what = min(
        ((amount, f"about {what}") for what, amount in amounts.items() if amount),
        default=(10**10, "a large corpus"),
    )
    size = min(
        max(2 ** round(math.log2(math.sqrt(amount))), 512),
        32768,
        choices["model.vocab_size"] or choices.least_vocabulary or math.inf,
    )
    choices.fill("tokenizer", f"bpe:{size}" if size > 257 else "bytes", f"for {what}")


def choose_vocabulary(choices: Choices, tokenizer_size: int | None) -> None:
    if choices.least_vocabulary >= (tokenizer_size or 1):
        choices.fill("model.vocab_size", choices.least_vocabulary, "the model's")
    elif tokenizer_size:
        grown = f"the tokenizer's; the model had {choices.least_vocabulary}"
        choices.fill(
            "model.vocab_size", tokenizer_size, grown if choices.least_vocabulary else "the tokenizer's"
        )


def check_vocabulary(choices: Choices, needed: int) -> None:
    if (choices["model.vocab_size"] or needed) < needed:
        raise UserError(
            f"model.vocab_size is {choices['model.vocab_size']}, but the tokenizer has {needed} ids. "
            f"Raise it to at least {needed}, or leave it out."
        )


def usual_depth(width: int) -> int:
    return max(2, min(round(width**0.7 / 7.5), width // 40))


def usual_seq_len(width: int) -> int:
    return 256 if width <= 256 else 512 if width < 512 else 1024 if width < 1024 else 2048


def hidden_parameters(width: int) -> int:
    return 12 * usual_depth(width) * width**2


def parameters_for(tokens: float) -> float:
    """20 tokens a hidden parameter is the best use of compute at scale. Short runs do best with fewer."""
    return tokens / min(20, max(4, 5 * (tokens / 1e6) ** 0.2))


def fill_width(choices: Choices, width: int, reason: str) -> int:
    """The nearest width above that the user's heads divide."""
    heads, kv_heads, size = (
        choices[f"model.{key}"] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    unit = (heads or kv_heads or 1) * (size or 8)
    return choices.fill(
        "model.hidden_size", heads * size if heads and size else -(-width // unit) * unit, reason
    )


def _batch_tokens(tokens: float) -> float:
    """From 1,800 for a run of a million tokens to nanochat's 2^19 at 2.5B, and on from there at its slope."""
    return max(1800 * (tokens / 1e6) ** 0.45, 2**19 * (tokens / 2.5e9) ** (0.8 if tokens < 2.5e9 else 0.383))


def expected_tokens(choices: Choices, supply: Supply) -> float:
    """The run's length, or where that hangs on the batch, a length to size the batch for."""
    if choices["train.tokens"]:
        return choices["train.tokens"]
    if steps := choices["train.steps"]:
        if choices["train.batch_size"]:
            return steps * choices["train.batch_size"] * (choices["train.seq_len"] or 256)
        return steps * max(1024, min(steps, 2**19))
    if supply.tokens is None:
        raise UserError("The size of the streamed data is unknown. Give --train.tokens or --train.steps.")
    return supply.tokens * choices.fill("train.epochs", 1.0, "no length was given")


def choose_shape(choices: Choices, tokens: float) -> int:
    """Fills in a Llama-like shape around whatever the user gave. Returns the width."""
    heads, kv_heads, size = (
        choices[f"model.{key}"] for key in ("num_attention_heads", "num_key_value_heads", "head_dim")
    )
    width = min(WIDTHS, key=lambda width: abs(math.log(hidden_parameters(width) / parameters_for(tokens))))
    width = fill_width(choices, width, f"suits {console.count(tokens)} tokens")
    choices.fill("model.num_hidden_layers", usual_depth(width), "suits the width")
    if ratio := choices["model.ffn_ratio"]:
        choices.fill("model.intermediate_size", int(ratio * width), f"{ratio} x the width")
    unit = 32 if width < 512 else 256
    choices.fill(
        "model.intermediate_size", math.ceil(8 / 3 * width / unit) * unit, "8/3 x the width, rounded up"
    )
    if heads is None:
        wanted = size or (32 if width < 256 else 64 if width < 1024 else 128)
        fitting = [n for n in range(kv_heads or 1, width + 1, kv_heads or 1) if size or width % (2 * n) == 0]
        if not fitting:
            raise UserError(
                f"model.hidden_size ({width}) cannot be split into heads of an even size"
                f"{f' in {kv_heads} groups' if kv_heads else ''}. Change it, or give model.head_dim."
            )
        heads = min(fitting, key=lambda n: abs(math.log(width / n / wanted)))
        choices.fill("model.num_attention_heads", heads, f"heads of size {size or width // heads}")
    choices.fill("model.num_key_value_heads", heads, "one for each query head")
    choices.fill("model.head_dim", width // heads, "the width over the heads")
    tied = width < 1024
    choices.fill("model.tie_word_embeddings", tied, "a small model" if tied else "a large model")
    return width


def choose_seq_len(choices: Choices, supply: Supply, width: int, limit: int | None) -> int:
    length, reason = usual_seq_len(width), "suits the width"
    if choices["model.arch"] == "bit":
        length, reason = limit or length, "the model's longest input"
    if supply.longest_sequence:
        length, reason = min(max(supply.longest_sequence - 1, 1), 8192), "fits the longest row"
    elif supply.exact and supply.tokens is not None:
        while length > 8 and length * (choices["train.batch_size"] or 4) >= supply.tokens:
            length, reason = length // 2, "the data is small"
    if limit and length > limit:
        length, reason = limit, "the model's longest input"
    length = choices.fill("train.seq_len", length, reason)
    if limit and length > limit:
        raise UserError(
            f"train.seq_len is {length}, but the model takes at most {limit} positions. Lower it."
        )
    return length


def choose_batch_and_steps(choices: Choices, tokens: float, sequences_per_epoch: int | None) -> None:
    length = choices["train.seq_len"]
    rows = max(_batch_tokens(tokens), 512) / length
    unit = 2 ** max(0, math.floor(math.log2(rows)) - 1)  # 1, 2, 3, 4, 6, 8, 12, 16, 24, ...
    rows = max(1, min(round(rows / unit) * unit, sequences_per_epoch or math.inf))
    batch = choices.fill(
        "train.batch_size", rows, f"{console.count(rows * length)} tokens a step suit the run's length"
    )
    if sequences_per_epoch is not None and sequences_per_epoch < batch:
        raise UserError(
            f"The training data makes {sequences_per_epoch} sequences of {length} tokens, "
            f"less than one batch of {batch}. Lower train.batch_size or train.seq_len, or give more data."
        )
    if choices["train.tokens"]:
        steps, reason = -(-choices["train.tokens"] // (batch * length)), "train.tokens"
    elif choices["train.epochs"] and sequences_per_epoch:
        steps, reason = (
            math.ceil(math.ceil(choices["train.epochs"] * sequences_per_epoch) / batch),
            "train.epochs",
        )
    else:
        return
    if choices.fill("train.steps", steps, f"from {reason}") != steps:
        raise UserError(
            f"train.steps is {choices['train.steps']}, but {reason} makes {steps}. Remove one of the two."
        )


def choose_evaluation(choices: Choices, steps: int, held_out_tokens: int) -> None:
    """A forward pass costs a third of a step, so ten training tokens for each one scored cost 3%."""
    cheap = math.ceil(10 * held_out_tokens / (choices["train.batch_size"] * choices["train.seq_len"]))
    choices.fill(
        "eval.every", int(rounded(max(cheap, steps / 20, 10))), "keeps evaluation to about 3% of the time"
    )
