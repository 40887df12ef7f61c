"""The registers of many threads, as arrays with one column for each thread."""

import re
from functools import cache

import numpy as np

_FIRST_ROW = {"R": 0, "UR": 256}
_ZERO_ROW, _ROWS = 255, 320


@cache
def _decode(text):
    """An operand's sign or other prefix, and its kind and value."""
    prefix, name = re.fullmatch(r"([-~|]*)(.*?)\|?", text).groups()
    if name in ("RZ", "URZ"):
        return prefix, "zero", 0
    if register := re.fullmatch(r"(U?R)(\d+)", name):
        return prefix, "register", _FIRST_ROW[register[1]] + int(register[2])
    return (prefix, "constant", name) if name.startswith("c[") else ("", "literal", text)


class Registers:
    """Writes reach only the `active` threads. Unwritten registers hold NaNs."""

    def __init__(self, count, constant_bank):
        self.count, self.active = count, np.ones(count, bool)
        self._rows = np.full((_ROWS, count), 0xFFFFFFFF, np.uint32)
        self._flags = {}
        self._bank = np.frombuffer(constant_bank + bytes(8), np.uint8)

    def spread(self, value, dtype=np.uint32):
        return np.full(self.count, value, dtype)

    def bits(self, text, word=0):
        """One 32-bit word of an operand, with no prefix applied."""
        _, kind, value = _decode(text)
        if kind == "register":
            return self._rows[value + word]
        if kind == "constant":
            return self._bank[self.address(value)[:, None] + 4 * word + np.arange(4)].view("u4")[
                :, 0
            ]
        return self.spread(0 if kind == "zero" else int(value, 0) >> 32 * word & 0xFFFFFFFF)

    def u32(self, text):
        prefix, bits = _decode(text)[0], self.bits(text)
        return -bits if prefix == "-" else ~bits if prefix == "~" else bits

    def integer(self, text, modifiers):
        return self.u32(text).view("u4" if "U32" in modifiers else "i4")

    def summand(self, text):
        """As the adder sees it: a negation is a complement and a carry."""
        if _decode(text)[0] == "-":
            return 2**32 - self.bits(text).astype("u8")
        return self.u32(text).astype("u8")

    def u64(self, text):
        return self.bits(text, 1).astype("u8") << 32 | self.bits(text)

    def real(self, text, dtype="f4"):
        prefix, kind, value = _decode(text)
        if kind == "literal":
            return self.spread(float(value.replace("QNAN", "NAN")), dtype)
        number = (self.bits(text) if dtype == "f4" else self.u64(text)).view(dtype)
        number = np.abs(number) if "|" in prefix else number
        return -number if "-" in prefix else number

    def flag(self, text):
        name = text.lstrip("!")
        value = self._flags.get(name)
        value = self.spread(name.endswith("T"), bool) if value is None else value
        return value if name == text else ~value

    def address(self, text):
        terms = text.rpartition("[")[2].rstrip("]").split("+")
        total = sum(
            self.u64(each[:-3]).view("i8")
            if each.endswith(".64")
            else self.u32(each).view("i4").astype("i8")
            for each in terms
        )
        return total if ".64" in text else total & 0xFFFFFFFF

    def set_flag(self, name, value):
        if not name.endswith("T"):
            self._flags[name] = np.where(self.active, value, self.flag(name))

    def write(self, name, values):
        """`values` has one row for each thread, and fills as many registers as it takes."""
        _, kind, first = _decode(name)
        if kind == "register":
            words = np.ascontiguousarray(values).view("u4").reshape(self.count, -1).T
            np.copyto(self._rows[first : first + len(words)], words, where=self.active)
