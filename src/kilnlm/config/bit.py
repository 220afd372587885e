"""The keys of the bit transformer."""

from typing import Self

from pydantic import model_validator

from kilnlm.config.values import Count, Fraction, Real, Section, Whole


class BitShape(Section):
    vocab_size: Count = 2
    """Always 2."""
    d_model: Count = 128
    """The width."""
    nhead: Count = 4
    """Attention heads."""
    num_layers: Count = 4
    """The depth."""
    dim_feedforward: Count = 512
    """The width inside the feed-forward layers."""
    max_seq_len: Count = 512
    """The longest input, in bits."""
    reversible: bool = True
    """Two coupled streams, whose backward pass keeps no activations."""
    chunk_size: Count | None = None
    """Attention stays within chunks of this many bits. By default it is full."""
    overlap: Whole = 0
    """Earlier positions that a chunk sees too."""
    use_checkpoint: bool = False
    """Recompute the activations of a model that is not reversible, as `train.recompute` does."""
    full_attn_logging: bool = False
    """A call without targets also returns each layer's attention, as `metrics["attention_maps"]`."""
    dropout: Fraction = 0.1
    """On the attention probabilities, inside the feed-forward layers and on both outputs."""
    lambda_K: Real = 0.1
    """The weight of K in S. It changes nothing else."""
    lambda_C: Real = 0.1
    """The weight of C in S."""
    lambda_S: Real = 0.1
    """The weight in S of the divergence from a fair coin."""

    @model_validator(mode="after")
    def _sizes_fit(self) -> Self:
        if self.vocab_size != 2:
            raise ValueError(f"The bit transformer has 2 ids, not {self.vocab_size}. Give --tokenizer bits.")
        if self.d_model % 2 or self.d_model % self.nhead:
            raise ValueError(
                f"model.d_model ({self.d_model}) must be even and a multiple of model.nhead ({self.nhead}). "
                "Change one of them."
            )
        return self
