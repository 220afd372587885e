"""The optimiser's settings, as rules in the model's size, the batch and the run's length.

The small end was tuned on laptop-sized runs. The large end meets the settings that Marin published for Llamas of
130M to 1.2B parameters. docs/performance.md has both.
"""

from kilnlm.models.build import count_parameters
from kilnlm.models.protocol import LanguageModel
from kilnlm.planning.choices import Choices
from kilnlm.planning.sizes import rounded

_SHORT_RUN_TOKENS = 5e7
_PRETRAINED_SHARE = 0.05  # of the learning rate from scratch


def _choose_adamw(choices: Choices, width: int, batch: int, gentle: float) -> None:
    lr = gentle * min(3e-3, 2e-3 * (128 / width) * (batch / 1024) ** 0.25)
    choices.fill("optim.lr", rounded(lr), "from the width and the batch")
    choices.fill("optim.betas", [0.9, 0.95], "usual for AdamW")
    choices.fill("optim.weight_decay", 0.1, "usual for AdamW")


def _choose_muon(choices: Choices, width: int, hidden: int, batch: int, gentle: float) -> None:
    small = 0.016 * (128 / width) ** 0.5 * (batch / 1536) ** 0.33
    large = 0.016 * (1.1e8 / hidden) ** 0.55 * min(1, batch / 5e5) ** 0.25
    choices.fill("optim.lr", rounded(gentle * min(small, large, 0.02)), "from the model's size and the batch")
    choices.fill(
        "optim.adam_lr", rounded(gentle * 0.03 * min(1, 8e5 / hidden) ** 0.44), "from the model's size"
    )
    choices.fill(
        "optim.momentum", 0.9 if hidden < 2e7 else 0.95 if hidden < 2e8 else 0.98, "from the model's size"
    )
    choices.fill("optim.betas", [0.6, 0.995] if batch < 16384 else [0.8, 0.98], "from the batch")
    cheap = batch >= 32 * width
    choices.fill(
        "optim.ns_steps", 5 if cheap else 3, "the usual" if cheap else "more would slow so small a step"
    )


def _choose_decay(choices: Choices, steps: int, epochs: float) -> None:
    """On repeated data, strong enough that the weights forget an epoch by the time it comes round again."""
    an_epoch = 1.45 * max(0.0, epochs - 1.5) / steps
    for key, rate in (("optim.weight_decay", "optim.lr"), ("optim.adam_weight_decay", "optim.adam_lr")):
        repeats = 0 if choices["model.init_from"] else min(an_epoch, 0.02) / choices[rate]
        decay = max(0.1 * min(1, steps / 4000), min(repeats, 2.0))
        choices.fill(key, round(decay, 2), "the data repeats" if repeats else "from the run's length")


def choose_optimiser(choices: Choices, model: LanguageModel, steps: int, epochs: float) -> None:
    batch, pretrained = (
        choices["train.batch_size"] * choices["train.seq_len"],
        bool(choices["model.init_from"]),
    )
    hidden = sum(map(count_parameters, model.blocks())) or count_parameters(model)
    muon, gentle = choices["optim.name"] != "adamw", _PRETRAINED_SHARE if pretrained else 1
    # The tuned start and the tricks for short runs were measured on our Llama alone.
    tuned = muon and not pretrained and choices["model.arch"] in (None, "llama", "qwen3")
    short = tuned and steps * batch < _SHORT_RUN_TOKENS and choices["optim.schedule"] in (None, "wsd")
    if muon:
        _choose_muon(choices, model.width, hidden, batch, gentle)
        _choose_decay(choices, steps, epochs)
    else:
        _choose_adamw(choices, model.width, batch, gentle)
    if short:
        if choices["optim.schedule"] is None and choices.fill(
            "optim.average", 0.08, "evens out small batches"
        ):
            choices.fill("optim.decay_power", 0.5, "the average allows a high learning rate for longer")
        if choices["data.layout"] != "rows":
            if not choices["model.initializer_range"] and not choices["data.stream"]:
                counted = int(rounded(min(2e6, 4 * steps * batch)))
                choices.fill(
                    "train.counted_tokens", counted, "their neighbours give the embedding a head start"
                )
            choices.fill(
                "train.context_warmup",
                rounded(min(0.5, 1e6 / (steps * batch))),
                "near words are learnt first",
            )

    one_cycle = choices["optim.schedule"] == "onecycle"
    if choices["optim.warmup_fraction"] is None:
        warmup = 0 if tuned and not one_cycle else min(steps // 10, 2000)
        choices.fill("optim.warmup_steps", warmup, "suits the optimiser and schedule")
    choices.fill("optim.final_lr_fraction", 1 / 250_000 if one_cycle else 0.0, "the schedule's usual end")
