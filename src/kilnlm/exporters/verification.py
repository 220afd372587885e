"""The checks that a Hugging Face export must pass before it gets its name."""

import torch
from torch import Tensor

from kilnlm.runs.saved_model import SavedModel
from kilnlm.runtime import console
from kilnlm.runtime.devices import free_memory
from kilnlm.runtime.errors import KilnError, UserError, require
from kilnlm.tokenizers.through_transformers import PROBE_TEXT

_PROBE_LENGTH = 64  # position 0 alone would not show a wrong RoPE
_MAX_PROBED_MODEL_BYTES = 2e9
_ROUND_TRIP_TOLERANCE = 1e-5
_TRANSFORMERS_TOLERANCE = 1e-4  # relative to the largest logit, if that is above 1


def verify_round_trip(source: SavedModel, exported: SavedModel) -> None:
    """The export, read back from the disk, has the source's weights, tokenizer and logits."""
    for name, spec in exported.weights.specs.items():
        tensor = exported.weights.read(name)
        if not torch.equal(tensor, source.weights.read(name).to(spec.dtype)):
            raise KilnError(
                f"The export's {name} differs from the source's, so it was dropped. Check the disk."
            )
        if spec.dtype == torch.float16 and not tensor.isfinite().all():
            raise UserError(f"{name} overflows float16. Export with --dtype bfloat16 or float32.")

    if _describe_tokenizer(exported) != _describe_tokenizer(source):
        raise KilnError("The export's tokenizer differs from the source's, so it was dropped.")

    has_same_dtype = exported.weights.specs == source.weights.specs
    if has_same_dtype and _is_small_enough_to_run(source):
        _, expected = _probe_logits(source)
        _, logits = _probe_logits(exported)
        tolerance = _ROUND_TRIP_TOLERANCE
        if not torch.allclose(logits, expected, rtol=tolerance, atol=tolerance, equal_nan=True):
            raise KilnError("The reloaded export gives other logits than its source, so it was dropped.")


def verify_in_transformers(exported: SavedModel) -> None:
    """transformers loads every tensor of the export, and gives our logits and our token ids."""
    transformers = require("transformers", "export --verify")
    ids, our_logits = _probe_logits(exported)
    their_model, loading_info = transformers.AutoModelForCausalLM.from_pretrained(
        exported.folder, dtype=torch.float32, output_loading_info=True, trust_remote_code=exported.trusted
    )
    problems = [f"{kind.replace('_', ' ')}: {sorted(names)}" for kind, names in loading_info.items() if names]

    with torch.no_grad():
        difference = (their_model(ids).logits - our_logits).abs().max().item()
    allowed = _TRANSFORMERS_TOLERANCE * max(1.0, our_logits.abs().max().item())
    if not difference <= allowed:  # NaN fails too
        problems.append(f"logits differ by {difference:.2g}")

    if (exported.folder / "tokenizer.json").exists() and exported.tokenizer:
        their_tokenizer = transformers.AutoTokenizer.from_pretrained(
            exported.folder, trust_remote_code=exported.trusted
        )
        ours = exported.tokenizer
        before = [ours.bos_id] if ours.adds_bos else []
        after = [ours.eos_id] if ours.adds_eos else []
        if their_tokenizer.encode(PROBE_TEXT) != [*before, *ours.encode(PROBE_TEXT), *after]:
            problems.append("its tokenizer gives other ids")

    if problems:
        raise KilnError(
            f"transformers does not agree with the export, so it was dropped: {'; '.join(problems)}."
        )
    console.say(
        f"transformers {transformers.__version__} loads the export, with logits within {difference:.1g} of ours."
    )


def _describe_tokenizer(saved: SavedModel) -> object:
    tokenizer = saved.tokenizer
    return tokenizer and (tokenizer.fingerprint, tokenizer.chat_templates, saved.marks, saved.adds_eos)


def _is_small_enough_to_run(saved: SavedModel) -> bool:
    """Running a large model whole would take more memory than a rank needed to train its shard."""
    size = sum(spec.nbytes for spec in saved.weights.specs.values())
    return size < min(_MAX_PROBED_MODEL_BYTES, free_memory(torch.device("cpu")) / 2)


def _probe_logits(saved: SavedModel) -> tuple[Tensor, Tensor]:
    """A fixed random sequence of ids, and the plain model's logits for it."""
    model = saved.load()
    limits = (_PROBE_LENGTH, saved.training.get("seq_len"), model.max_length)
    length = min(limit for limit in limits if limit)
    ids = torch.randint(model.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    with torch.no_grad():
        return ids, model(ids).logits
