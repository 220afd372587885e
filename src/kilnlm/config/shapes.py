"""The keys of each built-in architecture, under their usual names. A key left at None is derived."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from kilnlm.config.values import Count, Fraction, Positive, Real, Section, Whole, comma_list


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


LayerTypes = Annotated[list[Literal["sliding_attention", "full_attention"]], BeforeValidator(comma_list)]


class PMNetShape(DecoderShape):
    use_sliding_window: bool = True
    """Layers from `max_window_layers` on see only a window."""
    sliding_window: Count | None = 128
    """Positions in that window, the present one included."""
    max_window_layers: Whole = 0
    """The first layers, which keep full attention."""
    layer_types: LayerTypes | None = None
    """The kind of each layer, in place of the two keys above."""
    num_memory: Count = 4
    """Slots in a memory node, and so children of a node."""
    memory_size: Count = 64
    """Angles in a slot."""
    num_memory_read_heads: Count = 4
    """Heads that read the memory in each layer."""
    memory_write_period: Count = 3
    """Layers for each level of the tree; the first of them writes."""
    memory_cumsum: bool = True
    """False is the no-memory ablation: nothing passes between positions through the tree."""
    attention_bias: bool = False
    """Give the attention's projections biases."""
    attention_dropout: Fraction = 0.0
    """Dropout on the attention probabilities."""
    hidden_act: Literal["silu"] = "silu"
    """The gate's activation."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's scaling of the rotary frequencies."""
    initializer_range: Positive = 0.02
    """The standard deviation of the first matrices and embedding."""
    pad_token_id: Whole | None = None
    """An id whose embedding starts at zero and gets no gradient from lookups."""

    @model_validator(mode="after")
    def _layers_fit(self) -> Self:
        depth = self.num_hidden_layers
        if self.layer_types and depth and len(self.layer_types) != depth:
            raise ValueError(
                f"model.layer_types names {len(self.layer_types)} layers, but model.num_hidden_layers is {depth}. "
                "Give one kind for each layer, or leave it out."
            )
        if depth and self.num_memory ** min(-(-depth // self.memory_write_period), 64) > 2**31:
            raise ValueError("The memory tree would have over 2^31 slots. Raise model.memory_write_period.")
        if self.vocab_size and (self.pad_token_id or 0) >= self.vocab_size:
            raise ValueError("model.pad_token_id is outside the vocabulary. Lower it, or leave it out.")
        return self

    def windows(self) -> list[int | None]:
        """Of each layer; None for full attention."""
        sliding = [
            self.use_sliding_window and index >= self.max_window_layers
            for index in range(self.num_hidden_layers or 0)
        ]
        if self.layer_types:
            sliding = [kind == "sliding_attention" for kind in self.layer_types]
        return [self.sliding_window if slides else None for slides in sliding]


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
