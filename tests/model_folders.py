"""Tiny model folders, in the variations that people have. transformers itself is the oracle for each."""

import io
import json
import random
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path

import tokenizers
import torch
import transformers
from data.kit import llama_style, prose
from safetensors.torch import save_file

TEXTS = [prose(30, seed=5), " a space first,  12 and é中 🙂\n\n  x", 'it\'s "quoted"! #1', "one <extra> two"]
CHAT = [{"role": "user", "content": "the tea"}, {"role": "assistant", "content": "is hot"}]
TEMPLATE = "{{ bos_token }}{% for m in messages %}{{ m.role }}: {{ m.content }}{{ eos_token }}\n{% endfor %}"
TOOL_TEMPLATE = "{{ unk_token }}tools\n{% for m in messages %}{{ m.content }}{% endfor %}"
BOS, EOS = 1, 2  # in every vocabulary here
_SPECIAL = {"unk_token": "<unk>", "bos_token": "<s>", "eos_token": "</s>"}
_SIZES = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}


@dataclass(frozen=True)
class Variation:
    vocabulary: str = "byte_level"
    """`vocab_merges` or `sentencepiece`; or in a tokenizer.json `byte_level`, `llama` or `metaspace`."""
    adds_bos: bool = False
    declared_in: str = "tokenizer_config"
    """Which file names BOS and EOS: `tokenizer_config`, `special_tokens_map` or `config`."""
    added_in: str | None = None
    """Where `<extra>` and `<|end|>` are added: `tokenizer`, `added_tokens_decoder` or `added_tokens`."""
    tokenizer_config: dict = field(default_factory=dict)
    template_in: str | None = None
    """`tokenizer_config` or `file`; with several templates, `named_in_config` or `named_files`."""
    stop_ids_in: tuple = ()
    """Which of `config` and `generation_config` give `eos_token_id: [2, 1]`."""
    generation_config: dict | None = None
    model_type: str = "llama"
    config: dict = field(default_factory=dict)
    left_out: tuple = ()
    """Keys of config.json that take transformers' defaults."""
    tied_as: str | None = None
    """Which matrix of a tied model is saved: `embedding`, `head` or `both`."""
    shards: int = 1
    dtype: str = "float32"
    padding: int = 0
    """Rows of the embedding beyond the tokenizer's."""


_LLAMA3_ROPE = {
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
VARIATIONS = {
    "plain": Variation(),
    "llama2": Variation(
        "llama",
        adds_bos=True,
        tokenizer_config={"tokenizer_class": "LlamaTokenizer", "add_bos_token": True, "legacy": False},
        config={"rope_theta": 100.0, "rope_scaling": None, "torch_dtype": "float16"},
        dtype="float16",
        shards=3,
    ),
    "llama3_instruct": Variation(
        adds_bos=True,
        added_in="tokenizer",
        tokenizer_config={"additional_special_tokens": ["<|end|>"], "padding_side": "left"},
        template_in="tokenizer_config",
        stop_ids_in=("config", "generation_config"),
        generation_config={"do_sample": True, "temperature": 0.6, "top_p": 0.9},
        config={"rope_theta": 500.0, "rope_scaling": {"rope_type": "llama3", **_LLAMA3_ROPE}},
        tied_as="embedding",
        dtype="bfloat16",
    ),
    "vocab_merges": Variation(
        "vocab_merges", declared_in="special_tokens_map", added_in="added_tokens", tied_as="head"
    ),
    "sentencepiece": Variation("sentencepiece", adds_bos=True, template_in="file", tied_as="both"),
    "added_tokens_decoder": Variation(
        added_in="added_tokens_decoder",
        tokenizer_config={"extra_special_tokens": {"turn_token": "<|end|>"}},
        template_in="named_files",
        stop_ids_in=("generation_config",),
        padding=11,
    ),
    "ids_in_config_alone": Variation(
        "metaspace",
        adds_bos=True,
        declared_in="config",
        stop_ids_in=("config",),
        left_out=("num_key_value_heads",),
    ),
    "qwen3": Variation(
        model_type="qwen3",
        template_in="named_in_config",
        config={"head_dim": 16, "rope_parameters": {"rope_type": "default", "rope_theta": 50.0}},
        tied_as="head",
        shards=2,
    ),
}
"""Those that kilnlm's own Llama and Qwen3 run."""


def random_variation(seed):
    """Any mix of the above, and of features that only transformers runs."""
    pick = random.Random(seed).choice
    rope = [
        {},
        {"rope_theta": 77.0},
        {"rope_parameters": {"rope_type": "default", "rope_theta": 33.0}},
        {"rope_parameters": {"rope_type": "llama3", "rope_theta": 33.0, **_LLAMA3_ROPE}},
        {"rope_theta": 77.0, "rope_scaling": {"type": "linear", "factor": 2.0}},
    ]
    feature = [
        {},
        {},
        {"head_dim": 16},
        {"attention_bias": True},
        {"rms_norm_eps": 0.1},
        {"sliding_window": 4},
    ]
    settings = [{}, {}, {"add_prefix_space": True}, {"add_prefix_space": False}, {"add_eos_token": True}]
    vocabulary = pick(["byte_level", "llama", "metaspace", "vocab_merges", "sentencepiece"])
    has_json = vocabulary not in ("vocab_merges", "sentencepiece")
    return Variation(
        vocabulary,
        adds_bos=pick([False, True]),
        declared_in=pick(["tokenizer_config", "special_tokens_map"]),
        added_in=pick([None, "added_tokens_decoder", "added_tokens", "tokenizer" if has_json else None]),
        tokenizer_config=pick(settings),
        template_in=pick([None, "tokenizer_config", "file", "named_in_config", "named_files"]),
        stop_ids_in=pick([(), ("config",), ("generation_config",), ("config", "generation_config")]),
        generation_config=pick([None, {"repetition_penalty": 1.1}]),
        model_type=pick(["llama", "llama", "qwen3", "mistral" if has_json else "llama"]),
        config=pick(rope) | pick(feature),
        tied_as=pick([None, "embedding", "head", "both"]),
        shards=pick([1, 3]),
        dtype=pick(["float32", "bfloat16", "float16"]),
        padding=pick([0, 7]),
    )


def write_model_folder(folder, variation=VARIATIONS["plain"]):
    folder = Path(folder)
    folder.mkdir(parents=True)
    vocab_size = _write_tokenizer(folder, variation) + variation.padding
    config = {
        "model_type": variation.model_type,
        "vocab_size": vocab_size,
        **_SIZES,
        "num_key_value_heads": 2,
        "max_position_embeddings": 256,
        "tie_word_embeddings": variation.tied_as is not None,
        "bos_token_id": BOS,
        "eos_token_id": [EOS, BOS] if "config" in variation.stop_ids_in else EOS,
        **variation.config,
    }
    write_json(folder / "config.json", {key: config[key] for key in config if key not in variation.left_out})
    if variation.generation_config or "generation_config" in variation.stop_ids_in:
        eos = [EOS, BOS] if "generation_config" in variation.stop_ids_in else EOS
        generation = {"bos_token_id": BOS, "eos_token_id": eos, **(variation.generation_config or {})}
        write_json(folder / "generation_config.json", generation)
    _write_weights(folder, variation)
    return folder


def write_json(path, value):
    path.write_text(json.dumps(value))


def edit_json(path, **changes):
    write_json(path, json.loads(path.read_text()) | changes)


def _write_weights(folder, variation):
    model = transformers.AutoModelForCausalLM.from_config(
        transformers.AutoConfig.from_pretrained(folder), dtype=torch.float32
    )
    generator = torch.Generator().manual_seed(0)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.copy_(0.3 * torch.randn(parameter.shape, generator=generator) + (parameter.ndim == 1))
    dropped = {"embedding": "lm_head.weight", "head": "model.embed_tokens.weight"}.get(variation.tied_as)
    dtype = getattr(torch, variation.dtype)
    tensors = {
        name: value.to(dtype, copy=True) for name, value in model.state_dict().items() if name != dropped
    }
    if variation.shards == 1:
        save_file(tensors, folder / "model.safetensors", {"format": "pt"})
        return
    files = [
        f"model-{number + 1:05}-of-{variation.shards:05}.safetensors" for number in range(variation.shards)
    ]
    weight_map = {name: files[number % len(files)] for number, name in enumerate(tensors)}
    for file in files:
        save_file(
            {name: tensors[name] for name in tensors if weight_map[name] == file},
            folder / file,
            {"format": "pt"},
        )
    write_json(folder / "model.safetensors.index.json", {"metadata": {}, "weight_map": weight_map})


def _write_tokenizer(folder, variation):
    """Returns the size of the vocabulary."""
    added = {"<extra>": False, "<|end|>": True} if variation.added_in else {}  # whether each is special
    config, size = _write_vocabulary(folder, variation, added if variation.added_in == "tokenizer" else {})
    ids = {token: size + number for number, token in enumerate(added)}
    if variation.added_in == "added_tokens":
        write_json(folder / "added_tokens.json", ids)
    elif variation.added_in == "added_tokens_decoder":
        config["added_tokens_decoder"] = {
            ids[token]: {"content": token, "special": special, "normalized": False}
            for token, special in added.items()
        }
    if variation.declared_in == "special_tokens_map" and "added_tokens_decoder" not in config:
        write_json(
            folder / "special_tokens_map.json", {name: {"content": _SPECIAL[name]} for name in _SPECIAL}
        )
    elif variation.declared_in != "config":
        config |= _SPECIAL

    if variation.template_in == "tokenizer_config":
        config["chat_template"] = TEMPLATE
    elif variation.template_in == "named_in_config":
        config["chat_template"] = [
            {"name": "default", "template": TEMPLATE},
            {"name": "tool_use", "template": TOOL_TEMPLATE},
        ]
    elif variation.template_in:
        (folder / "chat_template.jinja").write_text(TEMPLATE)
    if variation.template_in == "named_files":
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(TOOL_TEMPLATE)
    if variation.declared_in != "config":
        write_json(folder / "tokenizer_config.json", config | variation.tokenizer_config)
    return size + len(added)


def _write_vocabulary(folder, variation, added):
    """Returns the start of a tokenizer_config.json, and the size of the vocabulary without `added`."""
    if variation.vocabulary == "sentencepiece":
        (folder / "tokenizer.model").write_bytes(_sentencepiece_model())
        return {"tokenizer_class": "LlamaTokenizer", "add_bos_token": variation.adds_bos}, 400
    is_llama = variation.vocabulary in ("llama", "metaspace")
    backend = tokenizers.Tokenizer.from_str(
        llama_style(variation.vocabulary == "metaspace") if is_llama else _byte_level_json()
    )
    size = backend.get_vocab_size()
    if variation.vocabulary == "vocab_merges":
        backend.model.save(str(folder))
        return {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": variation.adds_bos}, size
    backend.add_tokens(
        [tokenizers.AddedToken(token, special=added[token], normalized=False) for token in added]
    )
    template = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", BOS)])
    backend.post_processor = template if variation.adds_bos else None
    backend.save(str(folder / "tokenizer.json"))
    return {"tokenizer_class": "PreTrainedTokenizerFast"}, size


@cache
def _byte_level_json():
    backend = tokenizers.Tokenizer(tokenizers.models.BPE())
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    trainer = tokenizers.trainers.BpeTrainer(
        vocab_size=400,
        special_tokens=list(_SPECIAL.values()),
        initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    backend.train_from_iterator([prose(3000)], trainer)
    return backend.to_str()


@cache
def _sentencepiece_model():
    """With Llama 2's options."""
    import sentencepiece

    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(prose(30, seed).replace("\n", "") for seed in range(100)),
        model_writer=model,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        num_threads=1,
        minloglevel=2,
    )
    return model.getvalue()
