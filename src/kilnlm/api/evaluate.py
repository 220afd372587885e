"""`eval`: loss, perplexity and bits per byte."""

from typing import Any

from kilnlm.config.keys import flatten
from kilnlm.config.schema import Config
from kilnlm.data.in_memory import with_data_stored, with_named_sources
from kilnlm.data.readers.listing_scope import listing_scope
from kilnlm.inference.argument_types import WHOLE_NUMBER, check_types, optional
from kilnlm.inference.corpus_evaluation import evaluate_corpus
from kilnlm.inference.inference_model import InferenceModel, ModelOrPath
from kilnlm.runtime import notices
from kilnlm.runtime.errors import UserError
from kilnlm.runtime.system.shared_cores import sharing_cores

_KEYS_BESIDE_DATA = (
    "tokenizer",
    "eval.max_tokens",
    "eval.by_distance",
    "train.seq_len",
    "train.micro_batch_size",
    "train.device",
    "train.precision",
)


def evaluate(
    model: ModelOrPath,
    /,
    data: Any = None,
    *,
    stride: int | None = None,
    trust_remote_code: bool = False,
    **keys: Any,
) -> dict[str, Any]:
    """Score all of `data`, in windows of the trained length. Returns what `kilnlm eval --json` prints.

    `data` may map names to sources, each of which is also scored alone. With a `stride`, a window starts every so
    many tokens, and scores those that no earlier one has.
    """
    notices.start()
    check_types(optional(WHOLE_NUMBER), stride=stride)
    if stride is not None and stride < 1:
        raise UserError(f"The stride is {stride}. Give 1 or more, or leave it out.")
    if data is not None:
        keys["data"] = data
    keys = with_data_stored(flatten(with_named_sources(keys, "data")))
    config = Config(**keys)
    for key in keys:
        if not key.startswith(("data.", *_KEYS_BESIDE_DATA)):
            raise UserError(
                f"eval has no use for {key}. It takes the data keys, and {', '.join(_KEYS_BESIDE_DATA)}."
            )
    if not config.data.train and not config.data.val:
        raise UserError(
            "There is no data to score. Give --data and a file, a folder, a glob or a Hub data set."
        )
    loaded = InferenceModel(model, device=config.train.device, trusted=trust_remote_code)
    with listing_scope(), sharing_cores():
        return evaluate_corpus(loaded, config, stride and int(stride))
