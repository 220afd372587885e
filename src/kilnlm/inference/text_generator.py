"""Text in, text out: the one place that joins a model to its tokenizer for generation.

`generate`, the samples logged in training and lm-evaluation-harness all go through `TextGenerator`.
"""

from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kilnlm.inference.generation import Decoder, SamplingParams
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime import notices
from kilnlm.runtime.arithmetic import ceil_div
from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import Tokenizer

_PROMPT_SYMBOLS_DECODED = 8  # more than the 4 bytes of the longest UTF-8 character
_REPLACEMENT_CHARACTER = "\ufffd"  # what an unfinished UTF-8 sequence decodes to


@dataclass(frozen=True)
class TextGenerator:
    """Lengths count symbols. A symbol is one token, except with the bit tokenizer, where a byte is 9 tokens."""

    model: LanguageModel
    tokenizer: Tokenizer
    context_length: int
    marks: str
    """The BOS/EOS convention that the model was trained with: a value of `data.marks`."""
    stop_ids: Collection[int] = ()
    """What ends a text, beside the tokenizer's EOS."""
    start_id: int | None = None
    """What an empty prompt starts from, where prompts get no BOS. By default the tokenizer's EOS."""

    @property
    def decoder(self) -> Decoder:
        return Decoder(
            self.model, self.tokenizer.vocab_size, self.context_length, self.tokenizer.ids_per_symbol
        )

    def encode(self, text: str) -> list[int]:
        """The text alone. As in transformers and llama.cpp, a special token's string stands for that token."""
        return self.tokenizer.encode(
            text, parse_special=not self.tokenizer.settings.get("split_special_tokens")
        )

    def encode_prompt(self, prompt: str) -> list[int]:
        """With BOS, where the model takes one. An empty prompt starts where a document starts."""
        ids = self.encode(prompt)
        if self.marks == "bos_eos" and self.tokenizer.bos_id is not None:
            return [self.tokenizer.bos_id, *ids]
        if ids:
            return ids
        if self.start_id is not None:
            return [self.start_id]
        if self.tokenizer.eos_id is None:
            raise UserError("This tokenizer has no BOS or EOS token to start from. Give a --prompt.")
        return [self.tokenizer.eos_id]  # without BOS, each document follows the EOS of the one before

    def generate_ids(
        self, prompt_ids: Sequence[int], symbols: int, sampling: SamplingParams, *, stream: bool = True
    ) -> Iterator[int]:
        """The ids of exactly this many symbols. EOS does not end them."""
        count = symbols * self.tokenizer.ids_per_symbol
        return self.decoder.generate(prompt_ids, count, sampling, stream=stream)

    def generate_text(
        self, prompt_ids: Sequence[int], symbols: int, sampling: SamplingParams
    ) -> Iterator[str]:
        """The text of at most this many symbols, in chunks as it is generated. A stop id ends it."""
        new_ids = self.generate_ids(prompt_ids, symbols, sampling)
        return decode_stream(self.tokenizer, prompt_ids, new_ids, self.stop_ids)

    def continue_prompt(self, prompt: str, max_new_tokens: int, sampling: SamplingParams) -> Iterator[str]:
        """For a user's prompt. `max_new_tokens` is rounded up to whole symbols."""
        prompt_ids = self.encode_prompt(prompt)
        if len(prompt_ids) > self.context_length:
            notices.warn(
                f"The prompt has {len(prompt_ids)} tokens, and the model sees only the last {self.context_length}."
            )
        if self.tokenizer.adds_eos:
            notices.note(
                "In transformers this tokenizer appends EOS. The prompt gets none, so that it is continued."
            )
        symbols = ceil_div(max_new_tokens, self.tokenizer.ids_per_symbol)
        return self.generate_text(prompt_ids, symbols, sampling)


def decode_stream(
    tokenizer: Tokenizer, prompt_ids: Sequence[int], new_ids: Iterable[int], stop_ids: Collection[int] = ()
) -> Iterator[str]:
    """The text of `new_ids` up to the first EOS or stop id, in chunks that end on whole characters."""
    # A token's text can depend on the one before it (SentencePiece drops a leading space), so the end
    # of the prompt is decoded along with the new ids.
    ids = list(prompt_ids[-_PROMPT_SYMBOLS_DECODED * tokenizer.ids_per_symbol :])
    text = tokenizer.decode(ids)
    # SentencePiece's byte fallback gives up on a whole run of bytes that starts inside a character.
    while text.startswith(_REPLACEMENT_CHARACTER):
        del ids[: tokenizer.ids_per_symbol]
        text = tokenizer.decode(ids)
    characters_sent = len(text)
    for token in new_ids:
        if token == tokenizer.eos_id or token in stop_ids:
            break
        ids.append(token)
        text = tokenizer.decode(ids)
        if len(text) > characters_sent and not text.endswith(_REPLACEMENT_CHARACTER):
            yield text[characters_sent:]
            characters_sent = len(text)
    if len(text) > characters_sent:
        yield text[characters_sent:]
