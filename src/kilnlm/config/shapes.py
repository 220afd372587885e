"""The keys of each built-in architecture, under their usual names. A key left at None is derived."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from kilnlm.config.values import Count, Fraction, Positive, Real, Section, Whole, parse_comma_list
from kilnlm.runtime.arithmetic import ceil_div

_MAX_MEMORY_SLOTS = 2**31
_MAX_CHECKED_LEVELS = 64  # far past that limit already, and an absurd depth would take long as an exponent


class RopeScaling(Section):
    """Llama 3's RoPE scaling, which extends the context by lowering the low frequencies."""

    rope_type: Literal["llama3"] = "llama3"
    """The kind of RoPE scaling."""
    factor: Positive = 8.0
    """The lowest RoPE frequencies are divided by this."""
    low_freq_factor: Positive = 1.0
    """A frequency with fewer periods than this in the original context is scaled by the whole `factor`."""
    high_freq_factor: Positive = 4.0
    """A frequency with more periods than this is not scaled. Those in between are interpolated."""
    original_max_position_embeddings: Count = 8192
    """The context length before scaling."""

    @model_validator(mode="after")
    def _check_factor_order(self) -> Self:
        if self.high_freq_factor <= self.low_freq_factor:
            raise ValueError("model.rope_scaling.high_freq_factor must be above low_freq_factor. Raise it.")
        return self


class DecoderShape(Section):
    """The keys that the Llama-style decoders share, named as in transformers' `LlamaConfig`."""

    vocab_size: Count | None = None
    """The vocabulary size. By default the tokenizer's."""
    hidden_size: Count | None = None
    """The width of the residual stream. By default it follows from the number of training tokens."""
    intermediate_size: Count | None = None
    """The hidden width of the SwiGLU feed-forward network (FFN, or MLP)."""
    num_hidden_layers: Count | None = None
    """The number of transformer blocks."""
    num_attention_heads: Count | None = None
    """The number of query heads."""
    num_key_value_heads: Count | None = None
    """The number of KV heads. Fewer than the query heads gives grouped-query attention (GQA), and 1 gives
    multi-query attention (MQA). Both shrink the KV cache in generation."""
    head_dim: Count | None = None
    """The dimension of a head. By default `hidden_size / num_attention_heads`."""
    rope_theta: Positive = 10000.0
    """The base of the rotary position embedding (RoPE)."""
    rms_norm_eps: Positive = 1e-6
    """The epsilon of every RMSNorm."""
    tie_word_embeddings: bool | None = None
    """Weight tying: use the input embedding as the output head."""
    max_position_embeddings: Count | None = None
    """The context length that the exported model declares. By default `train.seq_len`."""

    @model_validator(mode="after")
    def _check_heads(self) -> Self:
        """Checks whichever of the sizes are set."""
        width = self.hidden_size
        heads = self.num_attention_heads
        kv_heads = self.num_key_value_heads
        head_dim = self.head_dim
        if heads and kv_heads and heads % kv_heads:
            raise ValueError(
                f"model.num_key_value_heads ({kv_heads}) does not divide model.num_attention_heads ({heads}). "
                "Choose a number that does."
            )
        if width and heads and not head_dim:
            if width % heads:
                raise ValueError(
                    f"model.num_attention_heads ({heads}) does not divide model.hidden_size ({width}). "
                    "Choose a number that does."
                )
            head_dim = width // heads
        if head_dim and head_dim % 2:
            raise ValueError(
                f"The head dimension is {head_dim}, but RoPE rotates pairs and needs an even one. "
                "Change model.hidden_size, model.num_attention_heads or model.head_dim."
            )
        return self


class LlamaShape(DecoderShape):
    ffn_ratio: Positive | None = None
    """Where `intermediate_size` is not given, make it this multiple of `hidden_size`, rounded down."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's RoPE scaling, for a longer context."""
    initializer_range: Positive | None = None
    """Initialise every matrix from a normal distribution with this standard deviation, as transformers does,
    in place of kilnlm's tuned initialisation."""


LayerTypes = Annotated[
    list[Literal["sliding_attention", "full_attention"]], BeforeValidator(parse_comma_list)
]


class PMNetShape(DecoderShape):
    use_sliding_window: bool = True
    """Use sliding-window attention in the layers from `max_window_layers` on."""
    sliding_window: Count | None = 128
    """The size of that window, the current position included."""
    max_window_layers: Whole = 0
    """The number of first layers that keep full attention."""
    layer_types: LayerTypes | None = None
    """The attention of each layer, in place of `use_sliding_window` and `max_window_layers`."""
    num_memory: Count = 4
    """Slots per memory node, which is also the branching factor of the tree."""
    memory_size: Count = 64
    """Phase angles per slot."""
    num_memory_read_heads: Count = 4
    """Heads that read the memory in each layer."""
    memory_write_period: Count = 3
    """Layers per level of the tree; the first of them writes."""
    memory_cumsum: bool = True
    """False is the no-memory ablation: nothing passes between positions through the tree."""
    attention_bias: bool = False
    """Add biases to the attention projections."""
    attention_dropout: Fraction = 0.0
    """Dropout on the attention probabilities."""
    hidden_act: Literal["silu"] = "silu"
    """The activation of the feed-forward network's gate."""
    rope_scaling: RopeScaling | None = None
    """Llama 3's RoPE scaling, for a longer context."""
    initializer_range: Positive = 0.02
    """The standard deviation with which the matrices and the embedding are initialised."""
    pad_token_id: Whole | None = None
    """The padding token, whose embedding starts at zero and gets no gradient from lookups."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        depth = self.num_hidden_layers
        if self.layer_types and depth and len(self.layer_types) != depth:
            raise ValueError(
                f"model.layer_types names {len(self.layer_types)} layers, but model.num_hidden_layers is {depth}. "
                "Give one kind for each layer, or leave it out."
            )
        if depth:
            levels = ceil_div(depth, self.memory_write_period)
            if self.num_memory ** min(levels, _MAX_CHECKED_LEVELS) > _MAX_MEMORY_SLOTS:
                raise ValueError(
                    "The memory tree would have over 2^31 slots. Raise model.memory_write_period."
                )
        if self.vocab_size and self.pad_token_id and self.pad_token_id >= self.vocab_size:
            raise ValueError("model.pad_token_id is outside the vocabulary. Lower it, or leave it out.")
        return self


class BitShape(Section):
    vocab_size: Count = 2
    """The vocabulary size: always 2."""
    d_model: Count = 128
    """The width of the residual stream."""
    nhead: Count = 4
    """The number of attention heads."""
    num_layers: Count = 4
    """The number of transformer blocks."""
    dim_feedforward: Count = 512
    """The hidden width of the feed-forward network."""
    max_seq_len: Count = 512
    """The longest input, in bits."""
    reversible: bool = True
    """Reversible layers: the backward pass rebuilds each layer's input from its output, so that no
    activations are stored."""
    chunk_size: Count | None = None
    """Chunked attention: attend only within chunks of this many bits. By default attention is full."""
    overlap: Whole = 0
    """Positions before a chunk that it also attends to."""
    use_checkpoint: bool = False
    """Activation (gradient) checkpointing for a model that is not reversible, as under `train.recompute`."""
    full_attn_logging: bool = False
    """A call without targets also returns each layer's attention, as `metrics["attention_maps"]`."""
    dropout: Fraction = 0.1
    """Dropout on the attention probabilities, inside the feed-forward network and on the outputs of both."""
    lambda_K: Real = 0.1
    """The weight of the logged `negentropy` (K) in the logged `symbiosis` (S). No lambda enters the loss."""
    lambda_C: Real = 0.1
    """The weight of the logged `lz_complexity` (C) in S."""
    lambda_S: Real = 0.1
    """The weight in S of the divergence from a fair coin."""

    @model_validator(mode="after")
    def _check_sizes(self) -> Self:
        if self.vocab_size != 2:
            raise ValueError(
                f"The bit transformer has a vocabulary size of 2, not {self.vocab_size}. Give --tokenizer bits."
            )
        if self.d_model % 2 or self.d_model % self.nhead:
            raise ValueError(
                f"model.d_model ({self.d_model}) must be even and a multiple of model.nhead ({self.nhead}). "
                "Change one of them."
            )
        return self
