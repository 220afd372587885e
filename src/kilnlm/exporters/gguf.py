"""One file that llama.cpp loads, for Llama and Qwen3."""

from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kilnlm.config.shapes import LlamaShape
from kilnlm.exporters.gguf_vocabulary import write_vocabulary
from kilnlm.models.attention import Rotary
from kilnlm.models.build import build_on_meta, stored_tensors
from kilnlm.runs.loading import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.errors import KilnError, UserError, require
from kilnlm.runtime.files import atomic_path

_KINDS = {"float32": "F32", "float16": "F16", "bfloat16": "BF16", "q8_0": "Q8_0"}
_Q8_BLOCK = 32


def _describe(writer: Any, shape: Any) -> None:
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


def _interleaved(weight: Tensor, head_size: int) -> Tensor:
    """llama.cpp's Llama turns neighbouring components, where ours pairs the two halves of a head."""
    return weight.view(-1, 2, head_size // 2, weight.shape[1]).transpose(1, 2).reshape(weight.shape)


def export_gguf(source: SavedModel, to: Path, dtype: str) -> None:
    config = source.model_config()
    if config.arch not in ("llama", "qwen3"):
        raise UserError(
            f"GGUF export serves Llama and Qwen3, and this model is {config.arch}. Use --format hf."
        )
    if source.tokenizer is None:
        raise UserError(
            f"{source.folder} has no tokenizer, which GGUF needs. Put its tokenizer.json in that folder."
        )
    gguf, shape = require("gguf", "export --format gguf"), LlamaShape(**config.own)
    if shape.rope_scaling and config.arch != "llama":
        raise UserError("llama.cpp scales RoPE this way for Llama alone. Use --format hf.")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH[config.arch.upper()], shape.num_hidden_layers)
    wanted = stored_tensors(build_on_meta(config))
    weights, head_size = source.tensors_for(config, wanted), shape.head_dim or 0
    to.parent.mkdir(parents=True, exist_ok=True)
    with atomic_path(to) as draft:
        writer = gguf.GGUFWriter(draft, config.arch, use_temp_file=True)
        writer.add_name(to.stem)
        writer.add_file_type(
            gguf.LlamaFileType[f"{'ALL' if dtype == 'float32' else 'MOSTLY'}_{_KINDS[dtype]}"]
        )
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe(writer, shape)
        add_bos = source.training.get("marks") == "bos_eos"
        write_vocabulary(writer, source.tokenizer, shape.vocab_size or 0, add_bos=add_bos)
        if shape.rope_scaling:
            plain, scaled = (Rotary(head_size, shape.rope_theta, one) for one in (None, shape.rope_scaling))
            writer.add_tensor("rope_freqs.weight", (plain.frequencies() / scaled.frequencies()).numpy())
        unquantised = 0
        for name in wanted:
            weight, kind = weights.read(name).float(), _KINDS[dtype]
            if config.arch == "llama" and name.endswith(("q_proj.weight", "k_proj.weight")):
                weight = _interleaved(weight, head_size)
            if weight.ndim == 1:
                kind = "F32"
            elif kind == "Q8_0" and weight.shape[1] % _Q8_BLOCK:
                kind, unquantised = "F16", unquantised + 1
            if kind == "F16" and not weight.to(torch.float16).isfinite().all():
                raise UserError(f"{name} does not fit float16. Export with --dtype bf16 or f32.")
            stored = gguf.GGMLQuantizationType[kind]
            data = gguf.quantize(np.ascontiguousarray(weight.numpy()), stored)
            writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), data, raw_dtype=stored)
        try:
            writer.write_header_to_file()
            writer.write_kv_data_to_file()
            writer.write_tensors_to_file()
        finally:
            writer.close()
        if len(gguf.GGUFReader(draft).tensors) != len(wanted) + bool(shape.rope_scaling):
            raise KilnError("The export does not read back whole, so it was dropped. Check the disk.")
    if unquantised:
        console.say(
            f"{unquantised} matrices stay f16, as q8_0 needs rows that are a multiple of {_Q8_BLOCK} long."
        )
