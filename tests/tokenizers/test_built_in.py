import numpy as np
import pytest
import transformers

from kilnlm import UserError
from kilnlm.config.data import DataConfig
from kilnlm.data.corpus import open_corpus
from kilnlm.tokenizers import bits, load_tokenizer


def spelled(text):
    return [int(digit) for digit in text.replace(" ", "")]


def test_the_bit_codec():
    assert bits.encode("A") == spelled("010000010")
    assert bits.encode("Hi") == spelled("010010000 011010010")
    assert bits.encode("é") == spelled("110000110 101010010")
    assert bits.decode_strict(bits.encode(bytes(range(256)))) == bytes(range(256))
    for place in range(45):
        flipped = [bit ^ (index == place) for index, bit in enumerate(bits.encode("Hello"))]
        with pytest.raises(UserError, match=f"Byte {place // 9} has bad parity"):
            bits.decode_strict(flipped)
        mended, changed = bits.repair_parity(flipped)
        assert changed == 1 and (bits.decode_strict(mended) == b"Hello") == (place % 9 == 8)
    assert bits.decode_lenient(spelled("010000011 111111110 0100")) == ("A\ufffd", 1)
    for wrong, message in (([0] * 8, "whole groups"), ([2] * 9, "only 0 and 1")):
        with pytest.raises(UserError, match=message):
            bits.decode_strict(wrong)


def test_packed_bits_start_each_row_on_a_byte(tmp_path):
    (tmp_path / "a.txt").write_text(text := "".join(f"{n} é " for n in range(400)), "utf-8")
    with open_corpus(
        DataConfig(train=tmp_path / "a.txt", val_fraction=0.1), load_tokenizer("bits"), vocab_size=2
    ) as data:
        sampler, (held,) = data.sampler(64, 0), data.validation_sets(64, None).values()
        for batch in (sampler.batch(range(sampler.sequences_per_epoch)), held.batch(range(len(held) - 1))):
            assert set(batch.lengths) == {63}
            assert all(bits.decode_strict(row[:63]) in text.encode() for row in batch.inputs)
        assert held.text_bytes() == pytest.approx(0.1 * len(text.encode()), abs=2)


@pytest.mark.parametrize("name", ["byt5", "bits"])
def test_a_saved_one_loads_as_itself(name, tmp_path):
    (tokenizer := load_tokenizer(name)).save(tmp_path)
    again = load_tokenizer(str(tmp_path))
    assert (type(again), again.fingerprint, again.eos_id) == (
        type(tokenizer),
        tokenizer.fingerprint,
        tokenizer.eos_id,
    )
    assert again.bulk_encoder()(["né", "</s>"])[0].tolist() == tokenizer.encode("né</s>")


def test_byt5_has_the_ids_of_transformers():
    ours, theirs, text = load_tokenizer("byt5"), transformers.ByT5Tokenizer(), "naïve 中文\n"
    assert [*ours.encode(text), ours.eos_id] == theirs.encode(text)
    assert (ours.vocab_size, ours.pad_id, ours.bos_id) == (len(theirs), theirs.pad_token_id, None)


def test_copy_paste_rows():
    task = "copy-paste:symbols=5,min_len=2,max_len=6,rows=50"
    with open_corpus(DataConfig(train=task, val=task), None, vocab_size=8) as data:
        batch, (held,) = data.sampler(16, 0).batch(range(50)), data.validation_sets(16, None).values()
        assert {*map(bytes, batch.inputs[batch.lengths > 8])}.isdisjoint(
            map(bytes, held.batch(range(50)).inputs)
        )
    assert set(batch.lengths) == {4, 6, 8, 10, 12}
    for inputs, targets, n in zip(batch.inputs, batch.targets, batch.lengths // 2, strict=True):
        assert inputs[n] == 2 and set(inputs[:n]) <= {3, 4, 5, 6, 7}
        assert np.flatnonzero(targets >= 0).tolist() == list(range(n, 2 * n))
        assert targets[n : 2 * n].tolist() == inputs[:n].tolist()
