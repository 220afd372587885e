"""Dropout follows the position in the data, which an exact resume needs, also in a block that is recomputed."""

import torch
from torch import nn

from kilnlm.kernels import Compilation
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime.devices import seed_dropout
from kilnlm.training.parallel import apply_activation_checkpointing


class OneBlock(LanguageModel):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList([nn.Sequential(nn.Dropout(0.5), nn.Linear(64, 1))])


def gradients_with_seeds(*seeds):
    model, x = OneBlock().cuda(), torch.ones(1, 64, device="cuda")
    apply_activation_checkpointing(model)
    compilation = Compilation(model, backend="aot_eager", fullgraph=True)
    (block,), gradients = model.blocks(), []
    with torch._functorch.config.patch(graphsafe_rng_functionalization=True):  # as with a real GPU
        for seed in seeds:
            seed_dropout(x.device, seed)
            gradients += torch.autograd.grad(block(x).sum(), block[1].weight)
    return [gradient.tolist() for gradient in gradients], compilation.failure


def test_a_compiled_block_that_is_recomputed_draws_from_the_seeded_generator(h100):
    ((first, other, again), failure), _ = h100.run(gradients_with_seeds, 1, 2, 1)
    assert failure is None and first == again != other
