"""One source as token ids: its training and validation data, its digest and its statistics."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from numpy.typing import NDArray

from kilnlm.data.store.shards import Shard, documents_checksum
from kilnlm.data.store.skip_counts import SkipCounts
from kilnlm.data.store.token_store import TokenStore, sum_if_known
from kilnlm.data.store.validation_split import Split
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

# The sample that stands in for a pass over all tokens. The digests in stored runs depend on both numbers.
SAMPLE_WINDOWS = 128
SAMPLE_WINDOW_TOKENS = 2048


@dataclass(frozen=True)
class TokenizedSource:
    name: str
    store: TokenStore
    """All of the source's tokens."""
    split: Split
    shards: list[Shard]
    """Empty for token files, which are read in place."""

    @property
    def train(self) -> TokenStore:
        return self.split.train

    @property
    def val(self) -> TokenStore:
        return self.split.val

    @property
    def skipped(self) -> SkipCounts:
        skipped = SkipCounts()
        for shard in self.shards:
            skipped.update(shard.info.skipped)
        return skipped

    def iter_in_source_order(self) -> Iterator[NDArray[Any]]:
        if not self.shards:
            yield from self.store.iter_token_ids()
        for shard in self.shards:
            yield from shard.iter_in_source_order()

    def digest(self) -> str:
        """Of the content alone: every document's hash where it was cached, and a sample of the token ids."""
        sizes = f"{documents_checksum(self.shards)} {self.train.num_tokens} {self.val.num_tokens}"
        digest = hashlib.sha256(sizes.encode())
        for store in (self.train, self.val):
            for _, token_ids in store.sample_windows(SAMPLE_WINDOWS, SAMPLE_WINDOW_TOKENS):
                digest.update(token_ids.astype("<u4").data)
        return digest.hexdigest()

    def check_usable(self, vocab_size: int) -> None:
        """Refuse a source with no tokens, or with ids outside the vocabulary. Token files are sampled."""
        if self.store.num_tokens == 0:
            skipped = self.skipped
            reasons = "; ".join(skipped.describe(reason) for reason in skipped.counts)
            explanation = f" (skipped: {reasons})" if reasons else ""
            raise UserError(
                f"{self.name} gives no tokens{explanation}. "
                "Check the files, --data.text_field and --data.min_chars."
            )
        if not self.shards:
            for start, token_ids in self.store.sample_windows(SAMPLE_WINDOWS, SAMPLE_WINDOW_TOKENS):
                self.store.check_token_ids(start, token_ids, vocab_size)
            return
        max_token_id = max(shard.info.max_token_id for shard in self.shards)
        if max_token_id >= vocab_size:
            raise UserError(
                f"{self.name} holds the id {max_token_id}, outside the vocabulary of {vocab_size:,}. Give the "
                "tokenizer that made the data with --tokenizer, or its vocabulary size with --model.vocab_size."
            )

    def statistics(self) -> dict[str, Any]:
        """One entry of "sources" in the output of `kilnlm prepare --json`."""
        skipped = self.skipped
        return {
            "name": self.name,
            "documents": self.store.num_documents if self.store.has_document_index else None,
            "bytes": self.store.text_bytes,
            "tokens": self.store.num_tokens,
            "held_out_tokens": self.val.num_tokens,
            "held_out_by": self.split.method if self.val.num_tokens else None,
            **({"conversations": True} if self.store.has_conversations else {}),
            "skipped": dict(skipped.counts),
            "skipped_at": skipped.examples,
        }

    def print_summary(self, *, unfinished: bool = False) -> None:
        sizes = []
        if self.store.has_document_index:
            sizes.append(_count_documents(self.store))
        if self.store.text_bytes:
            sizes.append(console.format_bytes(self.store.text_bytes))
        sizes.append(f"{console.format_count(self.store.num_tokens)} tokens")
        line = f"{self.name}: {', '.join(sizes)}"
        if unfinished:
            line += " so far"
        if self.val.num_tokens:
            taken = {
                "document": _count_documents(self.val),
                "stretches": f"{self.split.stretches:,} stretches",
                "tail": "the tail",
            }[self.split.method]
            line += f"; validation split: {taken} ({console.format_count(self.val.num_tokens)} tokens)"
        console.say(line)
        self.skipped.tell(self.name, self.store.text_bytes)


def _count_documents(store: TokenStore) -> str:
    kind = "conversation" if store.has_conversations else "document"
    return f"1 {kind}" if store.num_documents == 1 else f"{store.num_documents:,} {kind}s"


def sum_statistics(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """The totals of several sources' statistics; None where any source does not know its own."""
    totals = {
        key: sum_if_known(source[key] for source in sources) for key in ("documents", "bytes", "tokens")
    }
    skipped: Counter[str] = Counter()
    for source in sources:
        skipped.update(source["skipped"])
    return {**totals, "skipped": dict(skipped)}


def join_shards(shards: list[Shard]) -> TokenStore:
    """All their tokens: the validation sections, and then the training sections."""
    return TokenStore([shard.val for shard in shards] + [shard.train for shard in shards])


def split_shards_by_hash(shards: list[Shard]) -> Split:
    train = TokenStore(shard.train for shard in shards)
    val = TokenStore(shard.val for shard in shards)
    return Split(train, val, by_hash=True)
