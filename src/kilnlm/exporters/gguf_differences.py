"""Text for which llama.cpp will give other ids than the tokenizer does.

A tokenizer.json has many options that GGUF cannot hold, and each matters only for some vocabularies. So the
tokenizer is compared with its twin: the same vocabulary under llama.cpp's rules (its src/llama-vocab.cpp). The
probes are made from the tokenizer's own tokens and settings.
"""

import json
from collections import defaultdict
from collections.abc import Iterator

import tokenizers

from kilnlm.exporters.gguf_vocabulary import IGNORES_MERGES, Json, Vocabulary, flatten_sequence

_SENTENCEPIECE_SPACE = "▁"
# llama.cpp takes a token of such a name as special, even where the tokenizer has it as an ordinary one.
_ALWAYS_SPECIAL = (
    *("</s>", "<eos>", "[EOS]", "<EOT>", "_<EOT>", "[EOT]", "<end_of_turn>", "<end_of_utterance>"),
    *("<|endoftext|>", "<|end_of_text|>", "<|end|>", "<|im_end|>", "<|eot_id|>", "<|eom_id|>"),
    *("<PAD>", "[PAD]", "<PRE>", "<SUF>", "<MID>", "<REPO>"),
)
_AROUND_ADDED_TOKENS = ("{}", "a{}b", "a {} b", " {} ", "a\n{}\nb")
_SPACED_TEXTS = ("a", " a", "a ", "  a  b  ", "\na\n b\t", "a" + " " * 37 + "b", f"{_SENTENCEPIECE_SPACE}a")
_DECOMPOSED_TEXT = "cafe\u0301"
# Between them, these characters have every byte of UTF-8 text but for control characters and unassigned planes.
_CHARACTERS = ["\t", "\n", "\r", *map(chr, (*range(0x20, 0x7F), *range(0x80, 0x1000), 0x1F642))]
_CHARACTERS += map(chr, range(0x1000, 0x10000, 0x1000))
_PROBES_PER_BATCH = 4096


def find_differences(vocabulary: Vocabulary) -> Iterator[str]:
    """A warning, with an example, for each kind of text on which the two disagree."""
    spec = vocabulary.spec
    ours = tokenizers.Tokenizer.from_str(json.dumps(spec))
    twin = _make_twin(vocabulary)
    added_tokens = [token.content for token in twin.get_added_tokens_decoder().values()]
    probes = {
        "it applies no normalizer": _normalizer_probes(spec),
        "it has its own rule for the space before a word": list(_SPACED_TEXTS),
        "it has no lstrip, rstrip, single_word or normalized on added tokens, and its own rule for the space "
        "after one": [context.format(token) for token in added_tokens for context in _AROUND_ADDED_TOKENS],
        "it has its own rule for merging, and for ignore_merges": _vocabulary_probes(
            vocabulary, added_tokens
        ),
    }
    examples = {cause: _first_difference(ours, twin, texts) for cause, texts in probes.items()}
    examples["it matches the longest added token first, not the leftmost"] = _find_overlap(ours, added_tokens)
    examples["it needs a token for every byte"] = _find_missing_byte(vocabulary)
    for cause, text in examples.items():
        if text is not None:
            yield (
                f"llama.cpp will give other ids than this tokenizer for text such as {text!a}: {cause}. "
                "For the same ids, hand llama.cpp ids in place of text, or export with --format hf."
            )


def _make_twin(vocabulary: Vocabulary) -> tokenizers.Tokenizer:
    spec = vocabulary.spec
    model = spec["model"] | {"ignore_merges": vocabulary.pre_tokenizer == IGNORES_MERGES}
    added_ids = {token: model["vocab"][token] for token in _ALWAYS_SPECIAL if token in model["vocab"]}
    added_ids |= {added["content"]: added["id"] for added in spec["added_tokens"]}
    no_options = dict.fromkeys(("single_word", "lstrip", "rstrip", "normalized", "special"), False)
    added_tokens = [{"id": token_id, "content": token, **no_options} for token, token_id in added_ids.items()]
    if vocabulary.pre_tokenizer is None:
        model["merges"] = _sentencepiece_merges(vocabulary)
    twin = tokenizers.Tokenizer.from_str(
        json.dumps(spec | {"model": model, "added_tokens": added_tokens, "normalizer": None})
    )
    if vocabulary.pre_tokenizer is None:
        # A normalizer runs on each stretch of text between added tokens, which is where llama.cpp adds a space.
        steps: list[tokenizers.normalizers.Normalizer] = [
            tokenizers.normalizers.Replace(" ", _SENTENCEPIECE_SPACE)
        ]
        if vocabulary.adds_space_prefix:
            steps.append(tokenizers.normalizers.Prepend(_SENTENCEPIECE_SPACE))
        twin.normalizer = tokenizers.normalizers.Sequence(steps)
        twin.pre_tokenizer = None
    return twin


def _sentencepiece_merges(vocabulary: Vocabulary) -> list[list[str]]:
    """SentencePiece has no list of merges: it joins any two neighbours that spell a token."""
    tokens = vocabulary.spec["model"]["vocab"]
    listed = vocabulary.spec["model"]["merges"]
    cuts = [[token[:cut], token[cut:]] for token in tokens for cut in range(1, len(token))]
    possible = [pair for pair in cuts if pair[0] in tokens and pair[1] in tokens]
    unique = dict.fromkeys(map(tuple, [*listed, *possible]))
    ranks = vocabulary.merge_ranks()
    return sorted(map(list, unique), key=lambda pair: ranks.get("".join(pair), len(listed)))


def _normalizer_probes(spec: Json) -> list[str]:
    steps = flatten_sequence(spec["normalizer"])
    replaced = [step["pattern"]["String"] for step in steps if step["type"] == "Replace"]
    return [_DECOMPOSED_TEXT, *(f"a{text}b" for text in replaced)]


def _vocabulary_probes(vocabulary: Vocabulary, added_tokens: list[str]) -> list[str]:
    """The text of each token. Two rules for merging that agree on all of these agree on any text."""
    tokens = vocabulary.spec["model"]["vocab"]
    if vocabulary.pre_tokenizer:
        decoder = tokenizers.decoders.ByteLevel()
        texts = [decoder.decode([token]) for token in tokens]
    else:  # after a line break, where no space is added
        texts = ["\n" + token.replace(_SENTENCEPIECE_SPACE, " ") for token in tokens]
    probed_already = {*added_tokens, *(f"\n{token}" for token in added_tokens)}
    return [text for text in texts if text not in probed_already]


def _first_difference(ours: tokenizers.Tokenizer, twin: tokenizers.Tokenizer, texts: list[str]) -> str | None:
    for start in range(0, len(texts), _PROBES_PER_BATCH):
        batch = texts[start : start + _PROBES_PER_BATCH]
        encodings = (one.encode_batch_fast(batch, add_special_tokens=False) for one in (ours, twin))
        for text, expected, found in zip(batch, *encodings, strict=True):
            if expected.ids != found.ids:
                return text
    return None


def _find_overlap(ours: tokenizers.Tokenizer, added_tokens: list[str]) -> str | None:
    """Text in which an added token that the tokenizer takes runs into one that llama.cpp may take first."""
    tokens_by_prefix = defaultdict(list)
    for token in added_tokens:
        for cut in range(1, len(token)):
            tokens_by_prefix[token[:cut]].append(token)
    for first in added_tokens:
        for cut in range(1, len(first)):
            for second in tokens_by_prefix.get(first[cut:], ()):
                text = first[:cut] + second
                if second == first or len(second.encode()) < len(first.encode()):
                    continue
                if ours.encode(text, add_special_tokens=False).ids[:1] == [ours.token_to_id(first)]:
                    return text
    return None


def _find_missing_byte(vocabulary: Vocabulary) -> str | None:
    """A character that the vocabulary cannot spell. llama.cpp has no unknown token for it: it skips it, or fails."""
    tokens = vocabulary.spec["model"]["vocab"]
    as_bytes = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    for character in _CHARACTERS:
        if vocabulary.pre_tokenizer:
            ((byte_characters, _),) = as_bytes.pre_tokenize_str(character)
            spelling = list(byte_characters)
        elif character.replace(" ", _SENTENCEPIECE_SPACE) in tokens:
            continue
        else:
            spelling = [f"<0x{byte:02X}>" for byte in character.encode()]
        if not all(piece in tokens for piece in spelling):
            return character
    return None
