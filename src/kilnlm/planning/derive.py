"""Everything that the user left out, derived in order from what they gave."""

import math
from typing import NamedTuple

from kilnlm.config.model import SHAPES
from kilnlm.config.shapes import DecoderShape
from kilnlm.data.corpus import Corpus
from kilnlm.data.readers import is_copy_paste
from kilnlm.data.sampling.batch import Sampler, ValidationSet
from kilnlm.models.build import build_on_meta
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning import budget, sizes
from kilnlm.planning.choices import Choices
from kilnlm.planning.hardware import Machine, choose_hardware
from kilnlm.planning.memory import state_bytes
from kilnlm.planning.optimiser import choose_optimiser
from kilnlm.runtime import console
from kilnlm.tokenizers import Tokenizer

_OVERFITTING_EPOCHS = 2


class Derived(NamedTuple):
    model: LanguageModel
    """Without storage."""
    sampler: Sampler
    held_out: dict[str, ValidationSet]
    steps: int
    """Under a budget or for a stream, an estimate."""


def derive_model(choices: Choices, supply: sizes.Supply) -> tuple[LanguageModel, float]:
    """The model and its context, and the tokens that it is expected to see."""
    decoder = issubclass(SHAPES.get(choices["model.arch"] or "llama", object), DecoderShape)
    if choices["budget"]:
        tokens = budget.choose_width(choices, supply) if decoder else 0.0
    else:
        tokens = sizes.expected_tokens(choices, supply)
    if decoder:
        sizes.choose_shape(choices, tokens)
    model = build_on_meta(choices.config().model)
    length = sizes.choose_seq_len(choices, supply, model.width, model.max_length)
    if decoder:
        declared = choices.fill("model.max_position_embeddings", length, "the trained length")
        if declared < length and (choices["model.init_from"] or choices["branch_from"]):
            choices.keys["model.max_position_embeddings"] = length
    if choices["budget"]:
        tokens = budget.affordable_tokens(choices, supply, model.flops_per_token(length), model.width)
    return model, tokens


def derive_schedule(
    choices: Choices,
    model: LanguageModel,
    tokens: float,
    rows: int | None,
    machine: Machine,
    streamed: int | None = None,
) -> int:
    """The batch, the optimiser and the hardware's keys. Returns the steps.

    An epoch is so many `rows`, or for a stream about `streamed` tokens.
    """
    sizes.choose_batch_and_steps(choices, tokens, rows)
    length, batch = choices["train.seq_len"], choices["train.batch_size"]
    steps = choices["train.steps"] or math.ceil(tokens / (batch * length))
    epochs = steps * batch / rows if rows else choices["train.epochs"] or tokens / (streamed or tokens)
    choose_optimiser(choices, model, steps, epochs)
    if (choices["optim.warmup_steps"] or 0) >= steps > 1:
        console.warn(f"The run ends after {steps} steps, within its warm-up. Lower optim.warmup_steps.")
    if not choices["train.epochs"] and epochs > 1:
        console.say(
            f"The run repeats its data: {'about ' * bool(choices['budget'] or not rows)}{epochs:.3g} epochs."
        )

    config = choices.config()
    if config.budget and epochs > _OVERFITTING_EPOCHS and (config.data.val or config.data.val_fraction):
        choices.fill("checkpoint.export", "best", "repeated data may be overfitted")
    choices.fill("checkpoint.export", "last", "the schedule ends at its best")
    # Under a budget, every token that is scored is taken from training.
    least = min(260_000, max(8192, tokens / 50)) if config.budget else 260_000
    scored = int(sizes.rounded(min(max(steps * batch * length / 200, least), 1e7)))
    choices.fill("eval.max_tokens", scored, "enough for a steady figure")
    if config.data.train and all(is_copy_paste(one.path) for one in config.data.val or config.data.train):
        choices.fill("eval.by_distance", True, "the data is the copy-paste task")
    flops = model.flops_per_token(length) * steps * batch * length
    choose_hardware(
        choices, machine, width=model.width, state_bytes=state_bytes(model, config.optim), flops=flops
    )
    return steps


def _choose_prompt(choices: Choices, held_out: dict[str, ValidationSet], tokenizer: Tokenizer | None) -> None:
    if tokenizer and held_out and not choices["eval.by_distance"]:
        row = next(iter(held_out.values())).batch(range(1))
        words = tokenizer.decode(row.inputs[0, : row.lengths[0]].tolist()).split()[:4]
        if prompt := " ".join(words)[:40].replace("\ufffd", ""):
            choices.fill("log.prompts", [prompt], "the start of the held-out text")


def derive(
    choices: Choices, corpus: Corpus, tokenizer: Tokenizer | None, text_bytes: int | None, machine: Machine
) -> Derived:
    """Fills in `choices`, but for the micro batch, which takes a trial."""
    estimate = text_bytes // sizes.BYTES_PER_TOKEN if text_bytes else None
    exact = corpus.train_tokens is not None
    supply = sizes.Supply(corpus.train_tokens if exact else estimate, exact, corpus.longest_sequence)
    choices.fill("data.layout", corpus.layout, "suits the data")
    model, tokens = derive_model(choices, supply)
    length = choices["train.seq_len"]
    sampler = corpus.sampler(length, choices["seed"] or 0)
    steps = derive_schedule(choices, model, tokens, sampler.sequences_per_epoch, machine, estimate)
    held_out = corpus.validation_sets(length, choices["eval.max_tokens"])
    if not held_out and "checkpoint.export" in choices.reasons:
        choices.keys["checkpoint.export"], choices.reasons["checkpoint.export"] = (
            "last",
            "nothing is held out",
        )
    sizes.choose_evaluation(choices, steps, sum(map(len, held_out.values())) * length)
    _choose_prompt(choices, held_out, tokenizer)
    return Derived(model, sampler, held_out, steps)
