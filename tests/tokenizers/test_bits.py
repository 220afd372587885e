import pytest

from kilnlm.runtime.errors import UserError
from kilnlm.tokenizers import bits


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
        repaired, changed = bits.repair_parity(flipped)
        assert changed == 1 and (bits.decode_strict(repaired) == b"Hello") == (place % 9 == 8)
    assert bits.decode_lenient(spelled("010000011 111111110 0100")) == ("A\ufffd", 1)
    for wrong, message in (([0] * 8, "whole groups"), ([2] * 9, "only 0 and 1")):
        with pytest.raises(UserError, match=message):
            bits.decode_strict(wrong)
