"""Runs the blocks of one launch in lockstep, and counts the instructions that their warps issue.

It checks the bounds and alignment of each access, and that a thread waits for its asynchronous
copies. It knows nothing of caches, of time or of weak memory ordering.
"""

import struct
from collections import Counter

import numpy as np

from tests.backends.cuda.machine.arithmetic import MEANINGS
from tests.backends.cuda.machine.registers import Registers

_ARGUMENTS_AT, _FIRST_SHARED, _INSTRUCTION_BYTES = 0x210, 0x400, 16
_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_NO_EFFECT = {
    "BSSY",
    "BSYNC",
    "BREAK",
    "CCTL",
    "CGAERRBAR",
    "ERRBAR",
    "MEMBAR",
    "NOP",
    "WARPSYNC",
    "YIELD",
}
_RUNNING, _AT_BARRIER, _POLLING, _DONE = range(4)
_MOST_POLLS = 10_000


class Grid:
    """`memory` loads and stores bytes at arrays of addresses. `only` runs the first few blocks."""

    def __init__(self, code, blocks, threads, shared_bytes, arguments, memory, only=None):
        self.code, self.memory, self.threads = code, memory, threads
        count = (only or blocks) * threads
        bank = struct.pack("6I", threads, 1, 1, blocks, 1, 1).ljust(_ARGUMENTS_AT, b"\0")
        self.r = Registers(count, bank + arguments)
        self.block, self.thread = np.divmod(np.arange(count), threads)
        self.shared = np.full((only or blocks, shared_bytes), 0xFF, np.uint8)
        self.state, self.next, self.calls, self.commits = np.zeros((4, count), int)
        # Copies in flight: their threads, the groups that they belong to, their slots and bytes.
        self.in_flight = []
        self.issued = Counter()

    def run(self):
        polls = 0
        while (self.state != _DONE).any():
            by_block = self.state.reshape(-1, self.threads)
            met = ((by_block == _AT_BARRIER) | (by_block == _DONE)).all(1, keepdims=True)
            by_block[met & (by_block == _AT_BARRIER)] = _RUNNING
            if (running := self.state == _RUNNING).any():
                with np.errstate(all="ignore"):
                    self._advance(running & (self.calls == self.calls[running].max()))
            else:
                polls += 1
                assert polls < _MOST_POLLS, "the blocks wait for each other for ever"
                self.state[self.state == _POLLING] = _RUNNING
        return self.issued

    def _advance(self, running):
        """Moves the hindmost threads up to the others, which is where a warp joins up again."""
        at = self.next[running].min()
        together = running & (self.next == at)
        others = self.next[running & ~together].min(initial=len(self.code))
        warps, r, diverted = int(together.reshape(-1, 32).any(1).sum()), self.r, None
        while at < others and not diverted:
            guard, name, modifiers, operands = self.code[at]
            at += 1
            self.issued[name] += warps
            r.active = together & r.flag(guard) if guard else together
            if name in _NO_EFFECT or not r.active.any():
                continue
            if name not in MEANINGS:
                self.next[together] = at
                diverted = getattr(self, f"_{name.lower()}")(modifiers, *operands)
            elif (value := MEANINGS[name](r, modifiers, *operands)) is not None:
                r.write(operands[0], value)
        if not diverted:
            self.next[together] = at

    # These return true if threads now go elsewhere, or wait.

    def _bra(self, modifiers, *operands):
        if "DIV" in modifiers:  # warps are whole wherever a kernel asks
            return False
        *conditions, target = operands
        self.next[np.logical_and.reduce([self.r.active, *map(self.r.flag, conditions)])] = target
        return True

    def _call(self, _, target):
        self.calls += self.r.active
        return self._bra((), target)

    def _ret(self, _, register, base):
        self.calls -= self.r.active
        np.copyto(self.next, self.r.u32(register) // _INSTRUCTION_BYTES, where=self.r.active)
        return True

    def _exit(self, _):
        return self._enter(_DONE)

    def _bar(self, *_):
        return self._enter(_AT_BARRIER)

    def _enter(self, state):
        self.state[self.r.active] = state
        return True

    def _s2r(self, modifiers, to, name):
        known = {"SR_TID.X": self.thread, "SR_LANEID": self.thread % 32, "SR_CTAID.X": self.block}
        known |= {"SR_CgaCtaId": 0, "SRZ": 0}
        self.r.write(to, self.r.spread(known[name], "u8" if "64" in modifiers else "u4"))

    _s2ur = _s2r

    def _cs2r(self, modifiers, to, name):
        self._s2r(modifiers or ("64",), to, name)

    def _bytes_at(self, modifiers, address):
        size = next((_SIZES[each] for each in modifiers if each in _SIZES), 4)
        starts = self.r.address(address)[self.r.active]
        assert not (starts % size).any(), f"{address} is not aligned to {size} bytes"
        return starts[:, None] + np.arange(size)

    def _slots(self, modifiers, address):
        places = self._bytes_at(modifiers, address) - _FIRST_SHARED
        assert 0 <= places.min() <= places.max() < self.shared.shape[1], "outside shared memory"
        return places + self.block[self.r.active, None] * self.shared.shape[1]

    def _deliver(self, to, loaded, modifiers=()):
        if {"S8", "S16"} & set(modifiers):
            loaded = loaded.view(f"i{loaded.shape[1]}").astype("i4").view("u1")
        rows = np.zeros((self.r.count, max(loaded.shape[1], 4)), np.uint8)
        rows[self.r.active, : loaded.shape[1]] = loaded
        self.r.write(to, rows)

    def _contents(self, register, places):
        size = places.shape[1]
        words = [self.r.bits(register, at)[self.r.active] for at in range(-(-size // 4))]
        return np.stack(words, 1).view("u1")[:, :size]

    def _ldg(self, modifiers, to, address):
        self._deliver(to, self.memory.load(self._bytes_at(modifiers, address)), modifiers)

    def _ld(self, modifiers, to, address):
        """Only a barrier's poll has a generic address. It lets the other blocks run."""
        self._ldg(modifiers, to, address)
        return self._enter(_POLLING)

    def _stg(self, modifiers, address, register):
        places = self._bytes_at(modifiers, address)
        self.memory.store(places, self._contents(register, places))

    def _atom(self, modifiers, _, to, address, amounts):
        assert "ADD" in modifiers
        pairs = zip(
            self._bytes_at(modifiers, address), self.r.u32(amounts)[self.r.active], strict=True
        )
        self._deliver(to, np.concatenate([self._add(places[None], n) for places, n in pairs]))

    def _add(self, places, amount):
        before = self.memory.load(places)
        self.memory.store(places, (before.view("u4") + amount).view("u1"))
        return before

    def _lds(self, modifiers, to, address):
        self._deliver(to, self.shared.take(self._slots(modifiers, address)), modifiers)

    def _sts(self, modifiers, address, register):
        slots = self._slots(modifiers, address)
        self.shared.put(slots, self._contents(register, slots))

    def _ldgsts(self, modifiers, slot, address):
        threads, slots = np.flatnonzero(self.r.active), self._slots(modifiers, slot)
        self.shared.put(slots, 0xFF)
        loaded = self.memory.load(self._bytes_at(modifiers, address))
        self.in_flight.append((threads, self.commits[threads], slots, loaded))

    def _ldgdepbar(self, _):
        self.commits += self.r.active

    def _depbar(self, _, scoreboard, most_pending, *others):
        copies, self.in_flight = self.in_flight, []
        for copy in copies:
            threads, groups, slots, loaded = copy
            landed = self.r.active[threads] & (
                groups < self.commits[threads] - int(most_pending, 0)
            )
            self.shared.put(slots[landed], loaded[landed])
            if not landed.all():
                self.in_flight.append(tuple(each[~landed] for each in copy))
