"""The keys of PMNet, under the names that its authors' `config.json` uses."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, model_validator

from kilnlm.config.architectures import DecoderShape, RopeScaling
from kilnlm.config.values import Count, Fraction, Positive, Whole, comma_list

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
