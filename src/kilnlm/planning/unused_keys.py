"""Keys that the user set, and that another key leaves without effect."""

from kilnlm.config.resolved import ResolvedConfig
from kilnlm.config.schema import CUSTOM, Config
from kilnlm.kernels import has_gemm_kernel
from kilnlm.runtime import notices

_MUON_KEYS = ("optim.adam_lr", "optim.momentum", "optim.ns_steps", "optim.adam_weight_decay")
_OPTIMIZER_KEYS = ("optim.lr", "optim.betas", "optim.eps", "optim.weight_decay", "optim.sparse_embedding")
_SCHEDULE_KEYS = ("optim.warmup_steps", "optim.warmup_fraction", "optim.final_lr_fraction")


def note_unused_keys(given: Config, config: ResolvedConfig) -> None:
    keys = given.given()
    if "format_version" in keys:  # a run's config.yaml, which lists every key
        return
    if config.data.weights and any(source.weight for source in config.data.train):
        notices.note("The weights on the sources have no effect, as data.weights is given.")
    defaults = Config().values()
    for key, reason in _unused_keys(config).items():
        if keys.get(key) not in (None, defaults.get(key)):
            notices.note(f"{key} has no effect, as {reason}.")


def _unused_keys(config: ResolvedConfig) -> dict[str, str]:
    """Each with the reason."""
    data, optim, model = config.data, config.optim, config.model.own
    unused: dict[str, str] = {}
    if optim.name != "muon":
        unused |= dict.fromkeys(_MUON_KEYS, f"optim.name is {optim.name}")
    if optim.name == CUSTOM:
        unused |= dict.fromkeys(_OPTIMIZER_KEYS, "the optimizer is given from Python")
    if optim.schedule == CUSTOM:
        set_keys = (key for key in _SCHEDULE_KEYS if config.values()[key])
        unused |= dict.fromkeys(set_keys, "the schedule is given from Python")
    schedule = f"optim.schedule is {optim.schedule}"
    if optim.schedule != "wsd":
        unused |= dict.fromkeys(("optim.decay_fraction", "optim.decay_power"), schedule)
    if optim.schedule == "constant" and optim.final_lr_fraction:
        unused["optim.final_lr_fraction"] = schedule
    if optim.warmup_steps is not None:
        unused["optim.warmup_fraction"] = "optim.warmup_steps is given"
    if config.train.parallel != "hsdp":
        unused["train.shard_size"] = f"train.parallel is {config.train.parallel}"
    if not data.stream:
        unused["data.shuffle_window"] = "the data is not streamed, and is shuffled whole"
    if data.val and data.val_fraction and not data.chat_loss:
        unused["data.val_fraction"] = "there is a validation source"
    if config.branch_from:
        initialisations = ("train.counted_tokens", "train.induction_init")
        unused |= dict.fromkeys(initialisations, "a branch starts from its origin's weights")
    if not config.train.sampled_softmax:
        unused["optim.sparse_embedding"] = "the full softmax uses every row"
    if config.train.custom_gemm and not (config.train.device == "cpu" and has_gemm_kernel()):
        unused["train.custom_gemm"] = "the kernel needs a CPU with AVX2 and a C compiler"
    if config.model.arch != "hf":
        unused["model.definition"] = f"model.arch is {config.model.arch}"
    ffn_ratio = model.get("ffn_ratio") if config.model.arch in ("llama", "qwen3") else None
    if ffn_ratio and int(ffn_ratio * model["hidden_size"]) != model["intermediate_size"]:
        unused["model.ffn_ratio"] = "model.intermediate_size is given"
    if config.model.arch == "bit" and model.get("overlap") and not model.get("chunk_size"):
        unused["model.overlap"] = "there is no model.chunk_size"
    return unused
