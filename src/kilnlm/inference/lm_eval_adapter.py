"""Any of our models as lm-evaluation-harness sees one. Importing this needs that package."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from lm_eval.api.instance import Instance
from lm_eval.api.model import LM

from kilnlm.inference.generation import (
    NEUTRAL_GENERATION_OPTIONS,
    SamplingParams,
    inference_scope,
    truncate_left,
)
from kilnlm.inference.likelihood import Suffix, score_suffixes
from kilnlm.inference.text_generator import TextGenerator
from kilnlm.models.built_in import BuiltInModel
from kilnlm.models.external.hf import TransformersModel
from kilnlm.models.protocol import LanguageModel
from kilnlm.runtime import devices
from kilnlm.runtime.errors import UserError

_DEFAULT_NEW_TOKENS = 256  # as for the harness's own Hugging Face models
_LENGTH_KEYS = (
    "max_gen_toks",
    "max_new_tokens",
    "max_tokens",
    "max_completion_tokens",
)  # the first one counts
_HONOURED_KEYS = ("until", "do_sample", "temperature", "top_k", "top_p", "max_length", *_LENGTH_KEYS)

# Tokens in a batch: enough to fill the device's matmuls, unless memory has room for fewer.
_CPU_BATCH_TOKENS = 2**12
_GPU_BATCH_TOKENS = 2**15
_BATCH_MEMORY_FRACTION = 0.25  # of what is free, as the estimate is rough
_CACHED_VALUES_PER_WIDTH = 4  # in each block: keys and values, in a buffer that may be half empty
_MAX_PROMPT_SPREAD = 32  # between the prompts of a batch, as each id of it takes a decoding step
_TRIAL_LENGTH = 4
_TRIAL_TOLERANCE = 1e-3  # of the logits' spread; a model that fails by rounding is only slower


@dataclass(frozen=True)
class GenerationOptions:
    stop_strings: list[str]
    max_new_tokens: int
    max_length: int | None
    """Of the prompt and the answer together. It takes the place of `max_new_tokens`."""
    sampling: SamplingParams


def read_generation_options(arguments: Mapping[str, Any], task: str) -> GenerationOptions:
    """A task's `generation_kwargs`, by the harness's rules. One that would be ignored is refused."""
    given = {key: value for key, value in arguments.items() if value is not None}
    for key, value in given.items():
        if key not in _HONOURED_KEYS and value != NEUTRAL_GENERATION_OPTIONS.get(key):
            raise UserError(
                f"The task {task} sets {key} to {value!r}, which kilnlm's generation does not have. Take it out "
                "of the task's generation_kwargs, or export the model and run lm_eval --model hf on that."
            )
    until = given.get("until", [])
    lengths = [given[key] for key in _LENGTH_KEYS if key in given]
    temperature = float(given.get("temperature", 1.0))
    sampling = SamplingParams(temperature=0)  # greedy decoding ignores top_k and top_p, whatever they are
    if given.get("do_sample", "temperature" in given) and temperature:
        sampling = SamplingParams(temperature, given.get("top_k"), given.get("top_p", 1.0))
    return GenerationOptions(
        stop_strings=[stop for stop in ([until] if isinstance(until, str) else until) if stop],
        max_new_tokens=int(lengths[0]) if lengths else _DEFAULT_NEW_TOKENS,
        max_length=given.get("max_length"),
        sampling=sampling,
    )


@dataclass
class _Completion:
    """One request to generate, and its answer so far."""

    prompt_ids: list[int]
    max_ids: int
    options: GenerationOptions
    seed: int
    ids: list[int] = field(default_factory=list)
    text: str = ""
    has_stopped: bool = False

    @property
    def is_done(self) -> bool:
        return self.has_stopped or len(self.ids) >= self.max_ids

    def add(self, token: int, generator: TextGenerator) -> None:
        if token == generator.tokenizer.eos_id or token in generator.stop_ids:
            self.has_stopped = True
            return
        self.ids.append(token)
        # The harness decodes an answer without its prompt, so SentencePiece drops the answer's first space.
        self.text = generator.tokenizer.decode(self.ids)
        stop_positions = [self.text.index(stop) for stop in self.options.stop_strings if stop in self.text]
        if stop_positions:
            self.text = self.text[: min(stop_positions)]
            self.has_stopped = True


def _fitting_batch_tokens(model: LanguageModel, context: int) -> int:
    """A token takes its logits, one block's activations and its part of the KV cache."""
    device = next(model.parameters()).device
    in_block, _ = model.activations_per_token(context, lean=False)
    values = model.vocab_size + in_block + _CACHED_VALUES_PER_WIDTH * model.width * len(model.blocks())
    fitting = int(_BATCH_MEMORY_FRACTION * devices.free_memory(device) / (values * torch.float32.itemsize))
    return min(fitting, _CPU_BATCH_TOKENS if device.type == "cpu" else _GPU_BATCH_TOKENS)


def _can_decode_batches(model: LanguageModel) -> bool:
    """The cache of a user's own model may hold just one sequence, which is all that `generate` asks of it."""
    if model.new_cache() is None or any(isinstance(module, BuiltInModel) for module in model.modules()):
        return True
    is_from_transformers = any(isinstance(module, TransformersModel) for module in model.modules())
    return is_from_transformers and _passes_batch_trial(model)


def _passes_batch_trial(model: LanguageModel) -> bool:
    """Whether decoding a batch id by id gives each prompt's own logits. RWKV, for one, mixes up the sequences."""
    device = next(model.parameters()).device
    ids = torch.arange(2 * _TRIAL_LENGTH, device=device).view(2, -1) % model.vocab_size
    cache = model.new_cache()
    with inference_scope(device):
        together = torch.cat([model(step.contiguous(), cache=cache).logits for step in ids.split(1, 1)], 1)
        alone = torch.cat([model(prompt, cache=model.new_cache()).logits for prompt in ids.split(1)])
    return bool((together - alone).abs().max() <= _TRIAL_TOLERANCE * alone.std())


class HarnessModel(LM):  # type: ignore[misc]
    """Answers the harness's three kinds of request, in batches of at most `batch_tokens` or of one sequence."""

    def __init__(self, generator: TextGenerator, batch_tokens: int | None = None) -> None:
        super().__init__()
        self._generator = generator
        self._batch_tokens = batch_tokens or _fitting_batch_tokens(generator.model, generator.context_length)

    def loglikelihood(self, requests: Sequence[Instance]) -> list[tuple[float, bool]]:
        return self._score([self._encode_continuation(*request.args) for request in requests])

    def loglikelihood_rolling(self, requests: Sequence[Instance]) -> list[float]:
        scores = self._score([self._encode_document(request.args[0]) for request in requests])
        return [log_likelihood for log_likelihood, _ in scores]

    def generate_until(self, requests: Sequence[Instance]) -> list[str]:
        completions = [
            self._start_completion(
                request.args[0], read_generation_options(request.args[1], request.task_name)
            )
            for request in requests
        ]
        for batch in self._batch_completions([one for one in completions if not one.is_done]):
            self._complete(batch)
        return [one.text for one in completions]

    def _score(self, suffixes: list[Suffix]) -> list[tuple[float, bool]]:
        generator = self._generator
        return score_suffixes(generator.model, suffixes, generator.context_length, self._batch_tokens)

    def _encode_context(self, text: str) -> list[int]:
        """Unlike transformers, the harness puts no second BOS before a text that starts with one."""
        ids = self._generator.encode_prompt(text)
        bos_id = self._generator.tokenizer.bos_id
        has_added_bos = self._generator.marks == "bos_eos"
        return ids[1:] if has_added_bos and ids[:2] == [bos_id, bos_id] else ids

    def _encode_continuation(self, context: str, continuation: str) -> Suffix:
        # As the harness does for other models, a space at the seam belongs to the continuation.
        text = context + continuation
        context = context.rstrip()
        context_ids = self._encode_context(context)
        if context:
            continuation_ids = self._encode_context(text)[len(context_ids) :]
            if not continuation_ids:  # it has merged into the context's last token, and would cost nothing
                continuation_ids = self._generator.encode(text[len(context) :])
        else:
            continuation_ids = self._generator.encode(text)
            if continuation_ids[:1] == context_ids:
                del continuation_ids[0]
        return Suffix(context_ids + continuation_ids, len(continuation_ids))

    def _encode_document(self, text: str) -> Suffix:
        ids = self._generator.encode(text)
        # One BOS or EOS goes first, so that the first token is scored too. The harness's own model adds the
        # tokenizer's BOS after that and scores it as text, unless it is told `add_bos_token=False`.
        if self._generator.tokenizer.eos_id is not None:
            ids = self._generator.encode_prompt("") + ids
        return Suffix(ids, max(0, len(ids) - 1))

    def _start_completion(self, prompt: str, options: GenerationOptions) -> _Completion:
        generator = self._generator
        prompt_ids = self._encode_context(prompt)
        symbols = options.max_new_tokens
        # The harness drops the start of a prompt to make room for the answer. Where that leaves nothing, it
        # gives up, and here the window slides.
        room = generator.context_length - symbols * generator.tokenizer.ids_per_symbol
        if room > 0:
            prompt_ids = truncate_left(prompt_ids, room, generator.tokenizer.ids_per_symbol)
        if options.max_length is not None:
            symbols = (options.max_length - len(prompt_ids)) // generator.tokenizer.ids_per_symbol
        seed = int(torch.randint(2**62, ()))  # from torch's global generator, which the harness seeds
        prompt_ids = truncate_left(prompt_ids, generator.context_length, generator.tokenizer.ids_per_symbol)
        return _Completion(prompt_ids, symbols * generator.tokenizer.ids_per_symbol, options, seed)

    def _batch_completions(self, completions: list[_Completion]) -> Iterator[list[_Completion]]:
        """Prompts of about one length, which are sampled alike."""
        batch_tokens = self._batch_tokens if _can_decode_batches(self._generator.model) else 0
        by_settings = defaultdict(list)
        for one in sorted(completions, key=lambda one: len(one.prompt_ids), reverse=True):
            by_settings[one.options.sampling].append(one)
        for waiting in by_settings.values():
            max_ids = max(one.max_ids for one in waiting)
            while waiting:
                longest = len(waiting[0].prompt_ids)
                size = max(1, batch_tokens // min(longest + max_ids, self._generator.context_length))
                batch = [one for one in waiting[:size] if longest - len(one.prompt_ids) <= _MAX_PROMPT_SPREAD]
                yield batch
                del waiting[: len(batch)]

    def _complete(self, batch: list[_Completion]) -> None:
        new_ids = self._generator.decoder.generate_batch(
            [one.prompt_ids for one in batch],
            max(one.max_ids for one in batch),
            batch[0].options.sampling,
            [one.seed for one in batch],
        )
        for index, token in new_ids:
            if not batch[index].is_done:
                batch[index].add(token, self._generator)
                if all(one.is_done for one in batch):
                    return
