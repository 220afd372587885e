"""The keys of each built-in architecture, under their usual names. A key left at None is derived."""

from typing import Literal, Self

from pydantic import model_validator

from kilnlm.config.values import Count, Positive, Section


class RopeScaling(Section):
    rope_type: Literal["llama3"] = "llama3"
    """The kind of scaling."""
    factor: Positive = 8.0
    """How much the slowest rotations are slowed."""
    low_freq_factor: Positive = 1.0
    """Pairs that turn fewer times than this over the original context are slowed fully."""
    high_freq_factor: Positive = 4.0
    """Pairs that turn more often than this are left alone."""
    original_max_position_embeddings: Count = 8192
    """The context before scaling."""

    @model_validator(mode="after")
    def _ordered(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("model.rope_scaling.high_freq_factor must be above low_freq_factor. Raise it.")
        return self


class DecoderShape(Section):
    vocab_size: Count | None = None
    """Rows of the embedding. By default the tokenizer's size."""
    hidden_size: Count | None = None
    """The width. By default it follows from the number of training tokens."""
    intermediate_size: Count | None = None
    """The width inside the feed-forward layers."""
    num_hidden_layers: Count | None = None
    """The depth."""
    num_attention_heads: Count | None = None
    """Query heads."""
    num_key_value_heads: Count | None = None
    """Key and value heads: fewer than the query heads for grouped attention, 1 for multi-query."""
    head_dim: Count | None = None
    """The size of a head. By default the width over the heads."""
    rope_theta: Positive = 10000.0
    """The base of the rotary frequencies."""
    rms_norm_eps: Positive = 1e-6
    """Added to the mean square in every norm."""
    tie_word_embeddings: bool | None = None
    """Use the embedding as the output head."""
    max_position_embeddings: Count | None = None
    """The context that the exported model declares. By default `train.seq_len`."""

    @model_validator(mode="after")
    def _heads_fit(self) -> Self:
        width, heads, kv_heads = self.hidden_size, self.num_attention_heads, self.num_key_value_heads
        if heads and kv_heads and heads % kv_heads:
            raise ValueError(
                f"model.num_key_value_heads ({kv_heads}) does not divide model.num_attention_heads ({heads}). "
                "Choose a number that does."
            )
        if width and heads and not self.head_dim and width % heads:
            raise ValueError(
                f"model.num_attention_heads ({heads}) does not divide model.hidden_size ({width}). "
                "Choose a number that does."
            )
        size = self.head_dim or (width // heads if width and heads else 2)
        if size % 2:
            raise ValueError(
                f"The head size is {size}, but RoPE turns pairs and needs an even one. "
                "Change model.hidden_size, model.num_attention_heads or model.head_dim."
            )
        return self


class LlamaShape(DecoderShape):
    ffn_ratio: Positive | None = None
    """Makes `intermediate_size` this multiple of the width, rounded down, where that is not given."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's scaling of the rotary frequencies."""
    initializer_range: Positive | None = None
    """Draw every matrix with this standard deviation, as transformers does, in place of the tuned scheme."""
