"""ChatML, the chat template for a tokenizer that has none."""

from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers.base import Tokenizer
from kilnlm.tokenizers.chat_template import has_chat_template
from kilnlm.tokenizers.json_tokenizer import JsonTokenizer

MARKERS = ("<|im_start|>", "<|im_end|>")
TEMPLATE = (
    "{% for message in messages %}"
    "{{ '<|im_start|>' + message['role'] + '\\n' + message['content'] + '<|im_end|>\\n' }}"
    "{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)


def with_chat_template(tokenizer: Tokenizer, *, add_bos: bool) -> Tokenizer:
    """As it is, if it has a template. Markers that it lacks get the next ids."""
    if has_chat_template(tokenizer):
        return tokenizer
    if not isinstance(tokenizer, JsonTokenizer):
        raise UserError(
            "The bit tokenizer has no special tokens to mark a turn with. Choose another --tokenizer."
        )
    extended = tokenizer.with_special_tokens(MARKERS)
    bos = "{{ bos_token }}" if add_bos and tokenizer.bos_id is not None else ""
    extended.chat_templates = {"default": bos + TEMPLATE, **tokenizer.chat_templates}
    return extended
