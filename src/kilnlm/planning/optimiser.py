"""The optimiser's settings, as rules in the model's size, the batch and the run's length."""

from kilnlm.planning.choices import Choices
from kilnlm.planning.sizes import rounded


def choose_optimiser(choices: Choices, width: int, steps: int, epochs: float) -> None:
    batch = choices["train.batch_size"] * choices["train.seq_len"]
    scale = "from the width and the batch"
    if choices["optim.name"] == "adamw":
        choices.fill("optim.lr", rounded(min(3e-3, 2e-3 * (128 / width) * (batch / 1024) ** 0.25)), scale)
        choices.fill("optim.betas", [0.9, 0.95], "usual for AdamW")
        choices.fill("optim.weight_decay", 0.1, "usual for AdamW")
        warmup = min(steps // 10, 2000)
    else:
        choices.fill("optim.lr", rounded(0.01 * (128 / width) * (batch / 1024) ** 0.33), scale)
        choices.fill("optim.adam_lr", rounded(0.015 * (128 / width)), scale)
        choices.fill("optim.momentum", 0.85, "from the batch")
        choices.fill("optim.betas", [0.8, 0.98], "usual beside Muon")
        choices.fill("optim.weight_decay", 0.0, "from the run's length")
        warmup = 0
    one_cycle = choices["optim.schedule"] == "onecycle"
    if choices["optim.warmup_fraction"] is None:
        choices.fill(
            "optim.warmup_steps", steps // 10 if one_cycle else warmup, "suits the optimiser and schedule"
        )
    choices.fill("optim.final_lr_fraction", 1 / 250_000 if one_cycle else 0.0, "the schedule's usual end")
