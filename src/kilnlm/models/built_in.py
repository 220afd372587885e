"""The base classes of kilnlm's own architectures: what peft asks of a model, and the LM head with its loss."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NoReturn

import torch.nn.functional as F
from torch import Tensor, nn

from kilnlm.data.sampling.batch import IGNORE_INDEX
from kilnlm.data.sampling.candidates import scored_ids
from kilnlm.models.layers import DecoderSizes
from kilnlm.models.protocol import FLOPS_PER_PARAMETER, LanguageModel, Output, SampledIds


@dataclass
class ConfigForPeft:
    """The part of a transformers config that peft reads."""

    model_type: str
    tie_word_embeddings: bool


class BuiltInModel(LanguageModel):
    """Has the few members of a transformers model that peft needs under `task_type="CAUSAL_LM"`."""

    def __init__(self, model_type: str, tie_word_embeddings: bool = False) -> None:
        super().__init__()
        self.config = ConfigForPeft(model_type, tie_word_embeddings)

    def prepare_inputs_for_generation(self, *args: object, **kwargs: object) -> NoReturn:
        """peft keeps a reference to this method. Only transformers' `generate` would call it."""
        raise NotImplementedError("To generate with transformers, load the model's folder with transformers.")


def reject_unsupported_arguments(arguments: Mapping[str, object]) -> None:
    """peft passes transformers' arguments (`labels`, `attention_mask`, ...) to `forward`, as None unless given."""
    for name, value in arguments.items():
        if value is not None:
            raise TypeError(
                f"A kilnlm model does not take {name}. Its forward takes input_ids, targets (labels that are "
                "shifted already), lengths (of right-padded sequences), documents and cache."
            )


class HeadLoss(nn.Module):
    """The summed cross-entropy of the LM head's logits. Negative targets are not counted.

    It is handed the head, not the logits, so that a fused kernel can take its place.
    """

    def forward(
        self, lm_head: nn.Module, hidden: Tensor, targets: Tensor, sampled: SampledIds | None = None
    ) -> Tensor:
        logits = lm_head(hidden).float()
        if sampled:
            ids = sampled.ids[:, None].expand(-1, hidden.shape[1], -1)
            logits = logits.gather(2, ids) + sampled.corrections[:, None]
            targets = sampled.index_of(targets)
        targets = targets.long().flatten()
        return F.cross_entropy(
            logits.flatten(0, -2), targets.masked_fill(targets < 0, IGNORE_INDEX), reduction="sum"
        )


class DecoderWithHead(BuiltInModel):
    """A decoder under the name `model`, and an `lm_head` that may be tied to its token embedding."""

    def __init__(self, model_type: str, sizes: DecoderSizes, decoder: nn.Module) -> None:
        super().__init__(model_type, bool(sizes.tie_word_embeddings))
        self.vocab_size = sizes.vocab_size
        self.model = decoder
        self.lm_head = nn.Linear(sizes.hidden_size, sizes.vocab_size, bias=False)
        if sizes.tie_word_embeddings:
            self.lm_head.weight = decoder.get_parameter("embed_tokens.weight")
        self.head_loss = HeadLoss()

    def logits_or_loss(self, hidden: Tensor, targets: Tensor | None, sampled: SampledIds | None) -> Output:
        if targets is None:
            return Output(logits=self.lm_head(hidden))
        return Output(loss=self.head_loss(self.lm_head, hidden, targets, sampled))


def training_flops_per_token(model: LanguageModel, seq_len: int, samples: int) -> float:
    """`flops_per_token`, less what a sampled softmax with so many `samples` saves."""
    unscored = model.vocab_size - scored_ids(model.vocab_size, seq_len, samples)
    return model.flops_per_token(seq_len) - FLOPS_PER_PARAMETER * unscored * model.width


def full_softmax_cost(model: LanguageModel, seq_len: int, samples: int) -> float:
    """The FLOPs of a pass with the full softmax, as in evaluation, over those of one in training."""
    return model.flops_per_token(seq_len) / training_flops_per_token(model, seq_len, samples)
