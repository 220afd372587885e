"""Conversations to token ids, through the tokenizer's chat template."""

from datetime import datetime
from itertools import compress

from kilnlm.data.tokenize.chunks import Chunk
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer
from kilnlm.tokenizers.chat_template import ChatTemplate, Rendered, TemplateRefusal, has_chat_template

# For a template that writes the date. Tokens that changed with the day would not resume. Llama 3's default.
_TODAY = datetime(2024, 7, 26)


class ConversationEncoder:
    def __init__(self, tokenizer: Tokenizer | None, source_name: str) -> None:
        if tokenizer is None or not has_chat_template(tokenizer):
            raise UserError(
                f"{source_name} holds conversations, but the tokenizer has no chat template. Train on conversations "
                "first, or read them as plain text with --data.text_field, such as messages.content."
            )
        self.template = ChatTemplate(tokenizer, _TODAY)
        if not self.template.end_ids:
            raise UserError(
                "The tokenizer's chat template ends a reply with no special token, so the model could not learn to "
                "stop. Put eos_token after each reply in it, or remove it to get ChatML."
            )
        self.cache_key: list[object] = [
            tokenizer.fingerprint,
            tokenizer.chat_templates["default"],
            tokenizer.bos_id,
            tokenizer.eos_id,
        ]

    def render(self, chunk: Chunk) -> list[Rendered]:
        """Those that the template refuses become skips of the chunk."""
        rendered, is_kept = [], []
        for conversation in chunk.conversations:
            try:
                rendered.append(self.template.render(conversation.messages))
                is_kept.append(True)
            except TemplateRefusal as refusal:
                cause = str(refusal).partition(": ")[2] or str(refusal)
                chunk.skipped.add("refused by the chat template", [f"{conversation.where} ({cause[:100]})"])
                chunk.skipped.skipped_bytes += len(conversation.as_text())
                is_kept.append(False)
        chunk.hashes, chunk.sizes = (
            list(compress(chunk.hashes, is_kept)),
            list(compress(chunk.sizes, is_kept)),
        )
        return rendered
