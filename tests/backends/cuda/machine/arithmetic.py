"""What sm_90's instructions compute, as far as the kernels use them. Any other is an error.

Each function takes the registers, the modifiers and the operands. It returns the value of its
first operand, unless it sets that itself.
"""

import operator
import re
from functools import partial, reduce

import ml_dtypes
import numpy as np

MEANINGS = {}
_FLOATS = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32, "F64": np.float64}
_INTEGERS = {"U16": "u2", "S16": "i2", "U32": "u4", "U64": "u8", "S64": "i8"}
_RELATIONS = {
    name: getattr(operator, name.lower()) for name in ("LT", "LE", "GT", "GE", "EQ", "NE")
}
_CONNECTIVES = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
_FUNCTIONS = {"RCP": np.reciprocal, "SQRT": np.sqrt, "EX2": np.exp2, "LG2": np.log2}
_FUNCTIONS |= {"RSQ": lambda value: 1 / np.sqrt(value), "TANH": np.tanh}


def means(*names):
    """The uniform datapath has the same instructions, with a U in front."""

    def register(function):
        MEANINGS.update({prefix + name: function for name in names for prefix in ("", "U")})
        return function

    return register


def _pick(table, modifiers, default=None):
    return next((table[each] for each in modifiers if each in table), default)


def _leading_flags(operands):
    flags = []
    while re.fullmatch(r"U?P[\dT]", operands[len(flags)]):
        flags.append(operands[len(flags)])
    return flags, operands[len(flags) :]


def _sum_with_carries(r, outgoing, terms, incoming):
    total = sum(terms) + sum(r.flag(each).astype("u8") for each in incoming)
    for count, name in enumerate(outgoing, 1):
        r.set_flag(name, total >= count << 32)
    return total.astype("u4")


def _look_up(table, *inputs):
    minterms = (
        reduce(operator.and_, (x if row >> (2 - at) & 1 else ~x for at, x in enumerate(inputs)))
        for row in range(8)
        if int(table, 0) >> row & 1
    )
    return reduce(operator.or_, minterms, np.zeros_like(inputs[0]))


def _least_or_most(r, least, a, b):
    return np.where(r.flag(least), np.fmin(a, b), np.fmax(a, b))


def _to_single(exact, modifiers):
    nearest = exact.astype("f4")
    toward = _pick({"RP": np.inf, "RM": -np.inf, "RZ": -exact}, modifiers)
    if toward is None:
        return nearest
    overshot = np.sign(exact - nearest) == np.sign(toward)
    return np.where(overshot, np.nextafter(nearest, np.float32(toward)), nearest)


def _as_word(values):
    return values.view("u2").astype("u4") if values.itemsize == 2 else values


def _half(r, text, dtype=np.float16):
    name, _, halves = text.partition(".")
    return (r.bits(name) >> 16 * halves.startswith("H1")).astype("u2").view(dtype).astype("f4")


@means("MOV", "R2UR")
def _move(r, _, to, source, *lanes):
    return r.u32(source)


@means("LDC")
def _constant(r, modifiers, to, source):
    if "64" in modifiers:
        return r.u64(source)
    return r.u32(source) & _pick({"U8": 0xFF, "U16": 0xFFFF}, modifiers, 0xFFFFFFFF)


@means("SEL")
def _select(r, _, to, a, b, condition):
    return np.where(r.flag(condition), r.u32(a), r.u32(b))


@means("IADD3")
def _add_three(r, _, to, *operands):
    outgoing, (a, b, c, *incoming) = _leading_flags(operands)
    return _sum_with_carries(r, outgoing, map(r.summand, (a, b, c)), incoming)


@means("VIADD")
def _add_two(r, _, to, a, b):
    return r.u32(a) + r.u32(b)


@means("IABS")
def _magnitude(r, _, to, a):
    return np.abs(r.integer(a, ()))


@means("IMAD")
def _multiply_add(r, modifiers, to, *operands):
    outgoing, (a, b, c, *incoming) = _leading_flags(operands)
    product = r.integer(a, modifiers).astype("u8") * r.integer(b, modifiers).astype("u8")
    wide = "WIDE" in modifiers or "HI" in modifiers
    total = product + (r.u64(c) if wide else r.u32(c))
    total = sum(map(r.flag, incoming), total)
    for name in outgoing:
        r.set_flag(name, total < product)
    return total if "WIDE" in modifiers else (total >> 32 * wide).astype("u4")


@means("LEA")
def _shift_add(r, modifiers, to, *operands):
    outgoing, (a, b, *others) = _leading_flags(operands)
    value = r.integer(a, () if "SX32" in modifiers else ("U32",)).astype("u8")
    if "HI" in modifiers and "SX32" not in modifiers:
        value += r.u32(others.pop(0)).astype("u8") << 32
    shift, *incoming = others
    word = value << int(shift, 0) >> 32 * ("HI" in modifiers) & 0xFFFFFFFF
    return _sum_with_carries(r, outgoing, [word, r.summand(b)], incoming)


@means("SHF")
def _funnel_shift(r, modifiers, to, low, amount, high):
    width = 64 if {"U64", "S64"} & set(modifiers) else 32
    dtype = "i8" if {"S32", "S64"} & set(modifiers) else "u8"
    count = r.u32(amount) % width if "W" in modifiers else r.u32(amount).clip(max=min(width, 63))
    shift = operator.lshift if "L" in modifiers else operator.rshift
    joined = (r.u32(high).astype("u8") << 32 | r.u32(low)).view(dtype)
    return (shift(joined, count.astype(dtype)) >> 32 * ("HI" in modifiers)).astype("u4")


@means("LOP3")
def _bitwise(r, _, *operands):
    flags, (to, a, b, c, table, _) = _leading_flags(operands)
    value = _look_up(table, r.u32(a), r.u32(b), r.u32(c))
    for name in flags:
        r.set_flag(name, value != 0)
    r.write(to, value)


@means("PLOP3")
def _logic(r, _, to, unused, a, b, c, table, other_table):
    r.set_flag(to, _look_up(table, r.flag(a), r.flag(b), r.flag(c)))


@means("ISETP")
def _compare_integers(r, modifiers, to, unused, a, b, other, of_low_words=None):
    a, b = r.integer(a, modifiers), r.integer(b, modifiers)
    holds = _RELATIONS[modifiers[0]](a, b)
    if of_low_words:
        holds = np.where(a != b, holds, r.flag(of_low_words))
    r.set_flag(to, _pick(_CONNECTIVES, modifiers)(holds, r.flag(other)))


@means("VIMNMX")
def _integer_extreme(r, modifiers, to, a, b, least):
    return _least_or_most(r, least, r.integer(a, modifiers), r.integer(b, modifiers))


@means("VIADDMNMX")
def _extreme_of_sum(r, modifiers, to, a, b, c, least):
    a, b, c = (r.integer(each, modifiers) for each in (a, b, c))
    return _least_or_most(r, least, a + b, c)


@means("FLO")
def _leading_one(r, modifiers, to, a):
    position = np.frexp(r.u32(a).astype("f8"))[1].astype("i4") - 1
    return np.where(position < 0, position, 31 - position) if "SH" in modifiers else position


@means("PRMT")
def _permute(r, _, to, a, selectors, b):
    choices = np.stack([r.u32(a), r.u32(b)], 1).view("u1")
    nibbles = r.u32(selectors)[:, None] >> np.arange(0, 16, 4) & 15
    chosen = np.take_along_axis(choices, nibbles & 7, 1)
    return np.where(nibbles < 8, chosen, (chosen.view("i1") >> 7).view("u1"))


@means("P2R")
def _flags_to_bits(r, modifiers, to, _, a, mask):
    value, first = r.u32(a), 8 * int(modifiers[0][1:]) if modifiers else 0
    for at in (at for at in range(7) if int(mask, 0) >> at & 1):
        bit = np.uint32(1 << first + at)
        value = np.where(r.flag(f"P{at}"), value | bit, value & ~bit)
    return value


@means("R2P")
def _bits_to_flags(r, _, flags, a, mask):
    name, byte = (*a.split(".B"), 0)[:2]
    for at in (at for at in range(7) if int(mask, 0) >> at & 1):
        r.set_flag(f"P{at}", r.u32(name) >> 8 * int(byte) + at & 1 == 1)


@means("VOTE", "VOTEU")
def _vote(r, modifiers, *operands):
    *_, to, ballot = operands
    ayes, present = (r.flag(ballot) & r.active).reshape(-1, 32), r.active.reshape(-1, 32)
    r.set_flag(to, ((ayes == present).all(1) if "ALL" in modifiers else ayes.any(1)).repeat(32))


@means("SHFL")
def _shuffle(r, modifiers, unused, to, a, lane, clamp):
    present = r.active.reshape(-1, 32).sum(1)
    assert modifiers == ("BFLY",) and not (present % 32).any(), "a shuffle needs its whole warp"
    r.write(to, r.u32(a)[np.arange(r.count) ^ r.u32(lane) & 31])


def _float_arithmetic(function, dtype, r, modifiers, to, *operands):
    wider = "f8" if dtype == "f4" else np.longdouble
    exact = function(*(r.real(each, dtype).astype(wider) for each in operands))
    exact *= _pick(
        {f"{k}{n}": n**p for k, p in (("M", 1), ("D", -1)) for n in (2, 4, 8)}, modifiers, 1
    )
    exact = exact.clip(0, 1) if "SAT" in modifiers else exact
    return _to_single(exact, modifiers) if dtype == "f4" else exact.astype(dtype)


def _compare_floats(dtype, r, modifiers, to, unused, a, b, other):
    a, b, relation = r.real(a, dtype), r.real(b, dtype), modifiers[0]
    ordered = (a == a) & (b == b)
    holds = {"NUM": ordered, "NAN": ~ordered}.get(relation)
    if holds is None:
        holds = np.where(ordered, _RELATIONS[relation[:2]](a, b), relation.endswith("U"))
    r.set_flag(to, _pick(_CONNECTIVES, modifiers)(holds, r.flag(other)))


for _letter, _dtype in (("F", "f4"), ("D", "f8")):
    means(f"{_letter}ADD")(partial(_float_arithmetic, operator.add, _dtype))
    means(f"{_letter}MUL")(partial(_float_arithmetic, operator.mul, _dtype))
    means(f"{_letter}FMA")(partial(_float_arithmetic, lambda a, b, c: a * b + c, _dtype))
    means(f"{_letter}SETP")(partial(_compare_floats, _dtype))


@means("FSEL")
def _select_float(r, _, to, a, b, condition):
    return np.where(r.flag(condition), r.real(a), r.real(b))


@means("FMNMX")
def _float_extreme(r, _, to, a, b, least):
    return _least_or_most(r, least, r.real(a), r.real(b))


@means("FCHK")
def _needs_slow_division(r, _, to, a, b):
    exponents = np.frexp([r.real(a), r.real(b)])[1]
    r.set_flag(to, (np.abs(exponents) > 60).any(0) | (r.real(b) == 0))


@means("MUFU")
def _special_function(r, modifiers, to, a):
    name = modifiers[0].removesuffix("64H")
    if name == modifiers[0]:
        return _FUNCTIONS[name](r.real(a).astype("f8")).astype("f4")
    high_word = r.u32(a).astype("u8") << 32 if a[0] in "RUc" else r.real(a, "f8")
    return (_FUNCTIONS[name](high_word.view("f8")).view("u8") >> 32).astype("u4")


@means("I2F", "I2FP")
def _from_integer(r, modifiers, to, a):
    dtype = _pick(_INTEGERS, modifiers, "i4")
    exact = (r.u64(a) if dtype[1] == "8" else r.u32(a)).astype(dtype).astype("f8")
    return exact if "F64" in modifiers else _to_single(exact, modifiers)


@means("F2I")
def _to_integer(r, modifiers, to, a):
    dtype = _pick(_INTEGERS, modifiers, "i4")
    whole = (np.trunc if "TRUNC" in modifiers else np.rint)(r.real(a).astype("f8"))
    return whole.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


@means("F2F")
def _convert(r, modifiers, to, a):
    return _as_word(
        r.real(a, {"F32": "f4", "F64": "f8"}[modifiers[1]]).astype(_FLOATS[modifiers[0]])
    )


@means("F2FP")
def _convert_two(r, modifiers, to, high, low):
    return np.stack([r.real(low), r.real(high)], 1).astype(_FLOATS[modifiers[0]])


@means("HADD2")
def _widen_half(r, modifiers, to, zero, a):
    assert (modifiers, zero) == (("F32",), "-RZ"), "it is known only as a conversion"
    return _half(r, a)


@means("HFMA2")
def _two_halves(r, _, to, a, b, high, low):
    assert (a, b) == ("-RZ", "RZ"), "it is known only as a way to load a constant"
    return np.tile(np.float16([float(low), float(high)]), (r.count, 1))
