"""Everything that the user left out, derived in order from what they gave."""

import math
from typing import NamedTuple

from kilnlm.config.architectures import DecoderShape
from kilnlm.config.model import SHAPES
from kilnlm.data.batch import HeldOut, Sampler
from kilnlm.data.corpus import Corpus
from kilnlm.models.build import build_model
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning import sizes
from kilnlm.planning.choices import Choices
from kilnlm.planning.hardware import choose_hardware
from kilnlm.planning.optimiser import choose_optimiser
from kilnlm.runtime import console
from kilnlm.runtime.world import World


class Derived(NamedTuple):
    model: LanguageModel
    """Without storage."""
    sampler: Sampler
    held_out: dict[str, HeldOut]


def state_bytes(model: LanguageModel, optimiser: str) -> int:
    """Weights, gradients and the optimiser's state, all float32."""
    roles = model.roles()
    copies = {name: 3 if optimiser == "muon" and role == "matrix" else 4 for name, role in roles.items()}
    return sum(4 * copies[name] * parameter.numel() for name, parameter in model.named_parameters())


def derive(choices: Choices, corpus: Corpus, text_bytes: int | None, world: World) -> Derived:
    """Fills in `choices`, but for the micro batch, which takes a trial."""
    estimate = text_bytes // sizes.BYTES_PER_TOKEN if text_bytes else None
    exact = corpus.train_tokens is not None
    supply = sizes.Supply(corpus.train_tokens if exact else estimate, exact, corpus.longest_row)
    choices.fill("data.layout", corpus.layout, "suits the data")
    tokens = sizes.expected_tokens(choices, supply)
    decoder = issubclass(SHAPES.get(choices["model.arch"] or "llama", object), DecoderShape)
    if decoder:
        sizes.choose_shape(choices, tokens)
    model = build_model(choices.config().model)
    width = model.width
    length = sizes.choose_seq_len(choices, supply, width, model.max_length)
    if decoder:
        choices.fill("model.max_position_embeddings", length, "the trained length")
    sampler = corpus.sampler(length, choices["seed"] or 0)
    rows = sampler.rows_per_epoch
    sizes.choose_batch_and_steps(choices, tokens, rows)

    step_tokens = choices["train.batch_size"] * length
    steps = choices["train.steps"] or math.ceil(tokens / step_tokens)
    choose_optimiser(choices, width, steps)
    scored = int(sizes.rounded(min(max(steps * step_tokens / 200, 260_000), 1e7)))
    held_out = corpus.held_out(length, choices.fill("eval.max_tokens", scored, "enough for a steady figure"))
    sizes.choose_evaluation(choices, steps, sum(map(len, held_out.values())) * length)
    choices.fill("checkpoint.export", "last", "the schedule ends at its best")

    config = choices.config()
    flops = model.flops_per_token(length) * steps * step_tokens
    choose_hardware(
        choices, world, width=width, state_bytes=state_bytes(model, config.optim.name), flops=flops
    )
    if rows and not choices["train.epochs"] and (epochs := steps * choices["train.batch_size"] / rows) > 1:
        console.say(f"The run repeats its data: {epochs:.3g} epochs.")
    return Derived(model, sampler, held_out)
