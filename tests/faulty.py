"""Models that go wrong in chosen ways."""

import time

import torch
import torch.nn.functional as F
from torch import nn

from kilnlm import LanguageModel, Output


class Faulty(LanguageModel):
    """Sound, but for `fault`. Those of training strike in a row that holds `!!!`."""

    def __init__(self, vocab_size, fault="none"):
        super().__init__()
        self.fault = fault
        self.embedding, self.head = nn.Embedding(vocab_size, 16), nn.Linear(16, vocab_size)
        self.layers = nn.ModuleList([nn.Linear(16, 16), nn.Linear(16, 16)])
        nn.init.zeros_(self.layers[1].weight)  # would hide a leak that goes through it
        if fault == "unused":
            self.spare = nn.Parameter(torch.ones(3))
        if fault == "loud":
            nn.init.normal_(self.head.weight, std=100)

    def forward(self, input_ids, *, targets=None, **unused):
        x = self.embedding(input_ids)
        other = x.roll(-1, 1) if self.fault == "leak" else F.pad(x, (0, 0, 1, -1))
        logits = self.head(x + self.layers[1](self.layers[0](other).tanh()))
        if targets is None:
            return Output(logits=logits)
        if self.fault == "shift":
            logits, targets = logits[:, :-1], targets[:, 1:]
        reduction = "mean" if self.fault == "mean" else "sum"
        loss = F.cross_entropy(logits.flatten(0, 1), targets.flatten(), reduction=reduction)
        if not torch.is_grad_enabled():
            return Output(loss=loss)
        bangs = input_ids == ord("!")
        marked = (bangs[:, :-2] & bangs[:, 1:-1] & bangs[:, 2:]).any()
        return Output(
            loss=self._struck(loss, len(input_ids)) if marked or self.fault == "always nan" else loss
        )

    def _struck(self, loss, rows):
        if self.fault == "nan loss":
            return loss * torch.nan
        if self.fault == "always nan" and rows == 6 and loss.requires_grad:
            return loss * torch.nan
        if self.fault == "nan gradient":
            loss.register_hook(lambda gradient: gradient * torch.inf)
        if self.fault == "spike":
            self.head.weight.data.normal_(0, 8)
        if self.fault == "nan weights":
            self.layers[0].bias.data.fill_(torch.nan)
        if self.fault == "memory" and rows > 3:
            torch.empty(2**50)
        if self.fault == "hang":
            time.sleep(600)
        return loss


def marked_corpus(path, marked=(114,)):
    """Documents of one row each."""
    lines = [
        f'{{"text": "{"!!!" if n in marked else "abc"} {n:04} the cat sees the hill"}}\n' for n in range(240)
    ]
    path.write_text("".join(lines))
    return path


def faulty_keys(folder, fault, **more):
    """One epoch of 40 steps, in which step 14 meets the mark."""
    return {
        "data": str(marked_corpus(folder / "marked.jsonl")),
        "out": str(folder / "run"),
        "tokenizer": "bytes",
        "data.layout": "rows",
        "data.val_fraction": 0,
        "model.arch": f"{__file__}:Faulty",
        "model.fault": fault,
        "train.seq_len": 32,
        "train.batch_size": 6,
        "train.steps": 40,
        "train.device": "cpu",
        "log.every": 1,
        "checkpoint.every": 4,
    } | more
