"""How two readings of one tokenizer differ, and how to tell the user about it."""

from kilnlm.runtime import notices
from kilnlm.runtime.system.terminal import quote
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer
from kilnlm.tokenizers.through_transformers import PROBE_TEXT, TOKENIZER_FILE


def ids_mean_the_same(one: Tokenizer, other: Tokenizer) -> bool:
    """They may still split text in different ways, and either may have more added tokens."""
    if one.fingerprint == other.fingerprint:
        return True
    if not isinstance(one, JsonTokenizer) or not isinstance(other, JsonTokenizer):
        return False
    smaller, larger = sorted((one.vocabulary(), other.vocabulary()), key=len)
    has_same_model = one.vocabulary(with_added_tokens=False) == other.vocabulary(with_added_tokens=False)
    return has_same_model and smaller.items() <= larger.items()


def split_alike(one: Tokenizer, other: Tokenizer) -> bool:
    return one.encode(PROBE_TEXT) == other.encode(PROBE_TEXT)


def departs_from_its_file(tokenizer: Tokenizer | None) -> bool:
    return isinstance(tokenizer, JsonTokenizer) and tokenizer.departs_from_file


def as_written(name: str) -> str:
    """The value of `--tokenizer` that reads the tokenizer.json of a folder or a Hub repository as it is written."""
    return f"{name.rstrip('/')}/{TOKENIZER_FILE}"


def report_departure_from_file(tokenizer: Tokenizer | None, name: str, *, is_pretrained: bool) -> None:
    """`name` is its folder or its Hub name. A model that is trained from scratch learns either way to split."""
    if not departs_from_its_file(tokenizer):
        return
    cost = " A model that was trained by the file's rules does worse on such text." if is_pretrained else ""
    (notices.warn if is_pretrained else notices.note)(
        f"transformers splits some text in another way than {TOKENIZER_FILE} says, and kilnlm follows "
        f"transformers.{cost} To follow the file, give --tokenizer {quote(as_written(name))}"
    )
