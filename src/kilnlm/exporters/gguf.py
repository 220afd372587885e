"""Export to GGUF, the single file that llama.cpp loads, for Llama and Qwen3."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from kilnlm.exporters.gguf_differences import find_differences
from kilnlm.exporters.gguf_vocabulary import match_vocabulary, write_special_tokens, write_vocabulary
from kilnlm.models.build import build_on_meta, stored_tensors
from kilnlm.models.llama import LlamaSizes
from kilnlm.models.registry import architecture
from kilnlm.models.rope import Rotary
from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console, notices
from kilnlm.runtime.errors import KilnError, UserError, require
from kilnlm.runtime.files import atomic_path
from kilnlm.runtime.tensors import Tensors

if TYPE_CHECKING:  # an optional dependency
    from gguf import GGUFWriter

# For each dtype, the names of its `gguf.GGMLQuantizationType` and its `gguf.LlamaFileType`.
_TENSOR_TYPES = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_FILE_TYPES = {
    "float32": "ALL_F32",
    "float16": "MOSTLY_F16",
    "bfloat16": "MOSTLY_BF16",
    "q8_0": "MOSTLY_Q8_0",
}
_Q8_BLOCK_SIZE = 32  # the weights that share one scale
# llama.cpp changes how it tokenizes a model whose name holds one of these, and fails on other vocabularies.
_NAMES_WITH_OWN_RULES = re.compile("phi-?3|modern-bert", re.IGNORECASE)


def export_gguf(source: SavedModel, to: Path, dtype: str, name: str | None = None) -> None:
    name = name or to.stem
    config = source.model_config()
    if not architecture(config.arch).is_llama:
        raise UserError(
            "GGUF export supports Llama and Qwen3 with no biases, no sliding window and no RoPE scaling but "
            f"Llama 3's, which {source.folder} (of type {source.config_json.get('model_type')}) is not. "
            "Use --format hf; llama.cpp's convert_hf_to_gguf.py takes many more models."
        )
    tokenizer = source.tokenizer
    if tokenizer is None:
        raise UserError(f"{source.folder} has no tokenizer, which GGUF needs. Give --tokenizer.")
    gguf = require("gguf", "export --format gguf")
    shape = LlamaSizes(**config.own)
    if shape.rope_scaling and config.arch != "llama":
        raise UserError("llama.cpp supports this RoPE scaling only for Llama. Use --format hf.")
    if tokenizer.vocab_size > shape.vocab_size:
        raise UserError(
            f"In {source.folder}, the tokenizer's vocabulary size is {tokenizer.vocab_size}, but the model's is "
            f"{shape.vocab_size}. They do not belong together."
        )
    vocabulary = match_vocabulary(tokenizer)
    weights = source.checked_tensors(config)
    names = list(stored_tensors(build_on_meta(config)))
    for difference in find_differences(vocabulary):
        notices.warn(difference)

    to.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(to) as draft:
        # With a temporary file, the writer does not hold all tensors in memory.
        writer = gguf.GGUFWriter(draft, config.arch, use_temp_file=True)
        writer.add_name(config.arch if _NAMES_WITH_OWN_RULES.search(name) else name)
        writer.add_file_type(gguf.LlamaFileType[_FILE_TYPES[dtype]])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_hyperparameters(writer, shape)
        write_vocabulary(writer, vocabulary, shape.vocab_size)
        write_special_tokens(writer, source, tokenizer)
        tensor_count = len(names)
        if shape.rope_scaling:
            writer.add_tensor("rope_freqs.weight", _rope_frequency_divisors(shape).numpy())
            tensor_count += 1
        unquantized = _add_weights(writer, config.arch, shape, weights, names, _TENSOR_TYPES[dtype])
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        if len(gguf.GGUFReader(draft).tensors) != tensor_count:
            raise KilnError("The export does not read back whole, so it was dropped. Check the disk.")
    if unquantized:
        console.say(
            f"{unquantized} matrices stay f16, as q8_0 needs rows that are a multiple of {_Q8_BLOCK_SIZE} long."
        )


def _add_hyperparameters(writer: "GGUFWriter", shape: LlamaSizes) -> None:
    writer.add_vocab_size(shape.vocab_size)
    writer.add_context_length(shape.max_position_embeddings)
    writer.add_embedding_length(shape.hidden_size)
    writer.add_feed_forward_length(shape.intermediate_size)
    writer.add_block_count(shape.num_hidden_layers)
    writer.add_head_count(shape.num_attention_heads)
    writer.add_head_count_kv(shape.num_key_value_heads)
    writer.add_key_length(shape.head_dim)
    writer.add_value_length(shape.head_dim)
    writer.add_rope_dimension_count(shape.head_dim)
    writer.add_rope_freq_base(shape.rope_theta)
    writer.add_layer_norm_rms_eps(shape.rms_norm_eps)


def _rope_frequency_divisors(shape: LlamaSizes) -> Tensor:
    """llama.cpp takes Llama 3's RoPE scaling as a tensor with one divisor for each frequency."""
    unscaled = Rotary(shape.head_dim, shape.rope_theta, None).frequencies()
    scaled = Rotary(shape.head_dim, shape.rope_theta, shape.rope_scaling).frequencies()
    return unscaled / scaled


def _add_weights(
    writer: "GGUFWriter", arch: str, shape: LlamaSizes, weights: Tensors, names: list[str], matrix_type: str
) -> int:
    """Returns the number of matrices that could not be quantised."""
    import gguf

    name_map = gguf.get_tensor_name_map(gguf.MODEL_ARCH[arch.upper()], shape.num_hidden_layers)
    unquantized = 0
    for name in names:
        weight = weights.read(name).float()
        if arch == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
            weight = _interleave_rope_pairs(weight, shape.head_dim)
        type_name = "F32" if weight.ndim == 1 else matrix_type  # llama.cpp wants norm weights in float32
        if type_name == "Q8_0" and weight.shape[1] % _Q8_BLOCK_SIZE:
            type_name = "F16"
            unquantized += 1
        if type_name == "F16" and not weight.to(torch.float16).isfinite().all():
            raise UserError(f"{name} overflows float16. Export with --dtype bf16 or f32.")
        tensor_type = gguf.GGMLQuantizationType[type_name]
        data = gguf.quantize(np.ascontiguousarray(weight.numpy()), tensor_type)
        writer.add_tensor(name_map.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=tensor_type)
    return unquantized


def _interleave_rope_pairs(weight: Tensor, head_dim: int) -> Tensor:
    """Permute the rows of a query or key projection for llama.cpp's Llama.

    Its RoPE rotates components 2i and 2i + 1 of a head together. Ours, like transformers' and like
    llama.cpp's for Qwen3, pairs i with i + head_dim / 2.
    """
    halves = weight.view(-1, 2, head_dim // 2, weight.shape[1])
    return halves.transpose(1, 2).reshape(weight.shape)
