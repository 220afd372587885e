"""A source as ids: what is trained on, what is held out, and what was skipped."""

import hashlib
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from numpy.typing import NDArray

from kilnlm.data.sampling.packing import check_ids
from kilnlm.data.store.shards import Shard, documents_digest
from kilnlm.data.store.token_store import Store
from kilnlm.data.tokenize.chunks import Skips
from kilnlm.runtime import console
from kilnlm.runtime.errors import UserError

_SAMPLE = (128, 2048)  # pieces, and ids in each. Stored runs depend on these.


@dataclass(frozen=True)
class Tokenised:
    name: str
    whole: Store
    train: Store
    """All of a validation source."""
    held: Store
    by_hash: bool
    shards: list[Shard] = field(default_factory=list)
    """None for token files, which are read in place."""

    @property
    def skips(self) -> Skips:
        skips = Skips()
        for shard in self.shards:
            skips.update(shard.skips)
        return skips

    def in_source_order(self) -> Iterator[NDArray[Any]]:
        if not self.shards:
            yield from self.whole.blocks()
        for shard in self.shards:
            yield from shard.in_source_order()

    def digest(self) -> str:
        """Of the content alone: every document's text where it was cached, and a sample of the ids."""
        digest = hashlib.sha256(
            f"{documents_digest(self.shards)} {self.train.tokens} {self.held.tokens}".encode()
        )
        for store in (self.train, self.held):
            for _, ids in store.sample(*_SAMPLE):
                digest.update(ids.astype("<u4").data)
        return digest.hexdigest()

    def verify(self, vocab_size: int) -> None:
        """Refuse a source with nothing in it, or with ids that the model cannot take."""
        if not self.whole.tokens:
            skips = self.skips
            reasons = "; ".join(describe_skip(skips, reason) for reason in skips.counts)
            raise UserError(
                f"{self.name} gives no tokens{f' (skipped: {reasons})' if reasons else ''}. "
                "Check the files, --data.text_field and --data.min_chars."
            )
        if not self.shards:
            for start, ids in self.whole.sample(*_SAMPLE):
                check_ids(self.whole, start, ids, vocab_size)
        elif max(shard.highest_id for shard in self.shards) >= vocab_size:
            highest = max(shard.highest_id for shard in self.shards)
            raise UserError(
                f"{self.name} holds the id {highest}, outside the vocabulary of {vocab_size:,}. Give the "
                "tokenizer that made the data with --tokenizer, or its size with --model.vocab_size."
            )

    def figures(self) -> dict[str, Any]:
        whole, skips = self.whole, self.skips
        return {
            "name": self.name,
            "documents": whole.documents if whole.indexed else None,
            "bytes": whole.text_bytes,
            "tokens": whole.tokens,
            "held_out_tokens": self.held.tokens,
            "held_out_by": None if not self.held.tokens else "document" if self.by_hash else "tail",
            "skipped": dict(skips.counts),
            "skipped_at": skips.examples,
        }

    def announce(self, *, so_far: bool = False) -> None:
        whole, held = self.whole, self.held
        facts = [f"{whole.documents:,} document{'s' * (whole.documents != 1)}"] if whole.indexed else []
        facts += [console.size(whole.text_bytes)] if whole.text_bytes else []
        line = f"{self.name}: {', '.join([*facts, console.count(whole.tokens)])} tokens{' so far' * so_far}"
        if held.tokens:
            what = f"{held.documents:,} document{'s' * (held.documents != 1)}" if self.by_hash else "the tail"
            line += f"; held out {what} ({console.count(held.tokens)} tokens)"
        console.say(line)
        skips = self.skips
        for reason in skips.counts:
            console.say(f"{self.name}: skipped {describe_skip(skips, reason)}")


def describe_skip(skips: Skips, reason: str) -> str:
    count, places = skips.counts[reason], skips.examples[reason]
    return f"{count:,} ({reason}), at {'; '.join(places)}{'; ...' * (count > len(places))}"


def totals(sources: list[dict[str, Any]]) -> dict[str, Any]:
    """The sums of several sources' figures; None where any source does not know its own."""
    columns = {key: [figures[key] for figures in sources] for key in ("documents", "bytes", "tokens")}
    skipped = sum((Counter(figures["skipped"]) for figures in sources), Counter[str]())
    sums = {key: None if None in values else sum(values) for key, values in columns.items()}
    return {**sums, "skipped": dict(skipped)}


def stores_of(shards: list[Shard]) -> tuple[Store, Store, Store]:
    """All the ids, the documents that their hash keeps for training, and the others."""
    kept, held = [shard.kept for shard in shards], [shard.held for shard in shards]
    return Store(held + kept), Store(kept), Store(held)
