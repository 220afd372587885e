"""A model of your own: gated causal convolutions in place of attention.

kilnlm train --data notes/ --model.arch examples/own_model.py:ConvLM --model.width 96 --out runs/conv
kilnlm generate runs/conv --prompt "The list" --trust-remote-code
"""

import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm import LanguageModel, Output


class Block(nn.Module):
    def __init__(self, width: int, kernel_size: int) -> None:
        super().__init__()
        self.norm = nn.LayerNorm(width)
        self.mix = nn.Conv1d(width, width, kernel_size, groups=width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(2 * width, width)

    def forward(self, x: Tensor) -> Tensor:
        padded = F.pad(self.norm(x).mT, (self.mix.kernel_size[0] - 1, 0))  # on the left only, so it is causal
        return x + self.down(F.glu(self.up(self.mix(padded).mT)))


class ConvLM(LanguageModel):
    """The keys under `model` arrive as arguments. `vocab_size` is always among them."""

    def __init__(self, vocab_size: int, width: int = 128, depth: int = 4, kernel: int = 4) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocab_size, width)
        # The largest ModuleList is taken for the blocks, which are sharded, compiled and checkpointed.
        self.layers = nn.ModuleList(Block(width, kernel) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, vocab_size)

    def forward(self, input_ids: Tensor, *, targets: Tensor | None = None, **unused: object) -> Output:
        x = self.embedding(input_ids)
        for block in self.layers:
            x = block(x)
        logits = self.head(self.norm(x))
        if targets is None:
            return Output(logits=logits)
        # Targets are shifted already, and the loss is their sum.
        return Output(loss=F.cross_entropy(logits.flatten(0, 1).float(), targets.flatten(), reduction="sum"))
