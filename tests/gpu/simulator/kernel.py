"""Running a kernel's PTX on the host. Many blocks go in step, with each register as an array over their threads."""

import re
from collections import Counter, defaultdict
from functools import lru_cache

import numpy as np

from tests.gpu.simulator.instructions import dtype_of, lookup, multiply_matrices
from tests.gpu.simulator.memory import Fault, Shared

_AT_ONCE = 1 << 14  # threads
_WIDTHS = {"%p": "pred", "%rs": "b16", "%r": "b32", "%rd": "b64"}
_REGISTER = re.compile(r"%(?:p|rs|rd|r)\d+")
_OPERAND = re.compile(r"\{[^}]*\}|[^,\s][^,]*")
_MEETINGS = {"mma": 32, "shfl": 32, "vote": 32, "bar": None}  # the threads that must arrive together; None is the block


def _width(register):
    return dtype_of(_WIDTHS[register.rstrip("0123456789")])


def _names(operand):
    return [name.strip() for name in operand.strip("{}").split(",")]


def _literal(text, dtype):
    digits = text[2:] if text[:2] in ("0f", "0d") else None
    number = int(digits, 16) if digits else int(text.rstrip("U"), 0)
    return (
        np.array([number % 2 ** (8 * dtype.itemsize)], f"u{dtype.itemsize}")
        .astype(bool if dtype.kind == "b" else f"u{dtype.itemsize}")
        .view(dtype)
    )


class _Threads:
    """The state of those that go in step. A register that all of them share has one element."""

    def __init__(self, kernel, memory, arguments, blocks, size):
        self.memory, self.arguments, self.count = memory, arguments, len(blocks) * size
        self.block, self.thread = np.divmod(np.arange(self.count), size)
        self.registers = {"%tid.x": self.thread.astype("u4"), "%ctaid.x": (self.block + blocks.start).astype("u4")}
        self.shared, self.copies = Shared(len(blocks), list(kernel.variables.values())), [[]]
        self.active = None  # a mask, unless all of them are
        self.others = False  # whether some are waiting elsewhere, and so keep their registers

    def chosen(self, values):
        values = values if len(values) == self.count else np.broadcast_to(values, (self.count, *values.shape[1:]))
        return values if self.active is None else values[self.active]

    def spread(self, values):
        if self.active is None:
            return values
        result = np.zeros(self.count, values.dtype)
        result[self.active] = values
        return result


class Kernel:
    def __init__(self, ptx):
        header, _, body = re.sub(r"//.*", "", ptx).partition("\n{")
        self.name = re.search(r"\.entry (\w+)", header)[1]
        self.parameters = {name: dtype_of(type) for type, name in re.findall(r"\.param \.(\w+).* (\w+),?\n", header)}
        self.most_threads, self.variables, end = int(re.search(r"\.maxntid (\d+)", header)[1]), {}, 0
        for name, size in re.findall(r"\.shared .* (\w+)\[(\d+)\]", ptx):
            self.variables[name] = start, end = (start := end + 31 & -16), start + int(size)
        if sum(end - start for start, end in self.variables.values()) > 48 << 10 or ".local" in body:
            raise Fault("the kernel has too much shared memory, or has local memory")

        # A passage is entered only at its first instruction, and threads meet only there.
        passages, self._labels = [[]], {}
        body = re.sub(r"\{\s*\.reg \.b\d+ tmp;([^;]*;)\s*\}", r"\1", body.rpartition("}")[0])
        for label, statement in re.findall(r"(\$\w+):|([^;\s][^;]*);", body):
            if label:
                self._labels[label] = len(passages)
                passages.append([])
            elif statement[0] != ".":
                guard, opcode, rest = re.fullmatch(r"(?:@(\S+)\s+)?(\S+)\s*(.*)", statement, re.DOTALL).groups()
                name = opcode.partition(".")[0]
                if name in _MEETINGS and any(x[1].partition(".")[0] != name for x in passages[-1][:1]):
                    passages.append([])
                passages[-1].append((guard, opcode, [x.strip() for x in _OPERAND.findall(rest)]))
                passages += [[]] * (name in ("bra", "ret"))
                assert not guard or name == "bra", statement
        self._homes = Counter(name for passage in passages for name in set(_REGISTER.findall(str(passage))))
        self._passages = list(map(self._translate, passages))

    def run(self, memory, blocks, size, arguments):
        if not (0 < blocks < 2**31 and 0 < size <= self.most_threads):
            raise Fault(f"a launch of {blocks} blocks of {size} threads")
        step = max(_AT_ONCE // size, 1)
        try:
            with np.errstate(all="ignore"):
                for first in range(0, blocks, step):
                    self._run(_Threads(self, memory, arguments, range(first, min(first + step, blocks)), size), size)
        except Fault as fault:
            raise Fault(f"{self.name}: {fault}") from None
        finally:
            memory.end_kernel()

    def _run(self, threads, size):
        waiting = {0: np.ones(threads.count, bool)}
        while waiting:
            at, mask = self._next(waiting, size)
            threads.active, threads.others = None if mask.all() else mask, bool(waiting)
            _, actions, temporaries, ending = self._passages[at]
            for action in actions:
                action(threads)
            onward = {at + 1: mask}
            if ending:
                guard, label = ending
                taken = mask & (threads.registers[guard.lstrip("!")] != (guard[0] == "!")) if guard else mask
                onward = {at + 1: mask & ~taken}
                if label:
                    onward[self._labels[label]] = onward.get(self._labels[label], False) | taken
            for name in temporaries:
                threads.registers.pop(name, None)
            waiting.update({place: waiting.get(place, False) | part for place, part in onward.items() if part.any()})

    def _next(self, waiting, size):
        """The first passage that threads can enter, with those threads."""
        for at in sorted(waiting):
            if (meeting := self._passages[at][0]) is None:
                return at, waiting.pop(at)
            teams = waiting[at].reshape(-1, _MEETINGS[meeting] or size)
            ready = teams.all(1).repeat(teams.shape[1])
            if ready.any():
                if (rest := waiting.pop(at) & ~ready).any():
                    waiting[at] = rest
                return at, ready
        raise Fault("some threads wait at a barrier or a warp's instruction that the others never reach")

    def _translate(self, passage):
        """The kind of meeting that it starts with, its actions, the registers that end with it, and its branch."""
        first = passage[0][1].partition(".")[0] if passage else None
        ending = None
        if passage and passage[-1][1].partition(".")[0] in ("bra", "ret"):
            guard, _, operands = passage[-1]
            passage, ending = passage[:-1], (guard, operands[0] if operands else None)
        fresh = defaultdict(bool)
        for _, opcode, operands in passage:
            targets = [] if opcode.startswith(("st.", "cp.", "bar")) else _REGISTER.findall(operands[0])
            sources = _REGISTER.findall(str(operands[bool(targets) :]))
            for name in (*sources, *targets):
                fresh.setdefault(name, name not in sources)
        self._temporaries = {name for name, written in fresh.items() if written and self._homes[name] == 1}
        actions = [self._action(opcode, operands) for _, opcode, operands in passage]
        return first if first in _MEETINGS else None, actions, self._temporaries, ending

    def _getter(self, operand, dtype):
        if operand[0] != "%":
            value = _literal(str(self.variables[operand][0]) if operand in self.variables else operand, dtype)
            return lambda threads: value
        undefined = _literal("0x5A5A5A5A5A5A5A5A", width := dtype if "." in operand else _width(operand))
        own = f"u{dtype.itemsize}"
        if width.itemsize == dtype.itemsize:
            return lambda threads: threads.registers.get(operand, undefined).view(dtype)
        return lambda threads: threads.registers.get(operand, undefined).astype(own).view(dtype)

    def _setter(self, name):
        """A narrower integer is extended by its own signedness."""
        if name[0] != "%":
            return lambda threads, value: None
        width, merges = _width(name), name not in self._temporaries

        def set_register(threads, value):
            value = (
                value.view(width)
                if value.itemsize == width.itemsize
                else value.view(f"u{value.itemsize}" if value.dtype.kind == "f" else value.dtype).astype(width)
            )
            if merges and threads.others and name in threads.registers:
                value = np.where(threads.active, value, threads.registers[name])
            threads.registers[name] = value

        return set_register

    def _address(self, operand):
        base, _, offset = operand.strip("[]").partition("+")
        get, offset = self._getter(base, np.dtype("u8")), _literal(offset or "0", np.dtype("u8"))
        return lambda threads: get(threads) + offset

    def _action(self, opcode, operands):
        name = opcode.partition(".")[0]
        if name in ("ld", "st", "cp", *_MEETINGS) or (name == "mov" and "{" in str(operands)):
            return getattr(self, f"_{name}")(opcode, *operands)
        function, types = lookup(opcode)
        put, getters = self._setter(operands[0]), list(map(self._getter, operands[1:], types))
        return lambda threads: put(threads, function(*[get(threads) for get in getters]))

    def _mov(self, opcode, target, source):
        """Between a register and its parts."""
        size = dtype_of(opcode.rpartition(".")[2]).itemsize
        getters = [self._getter(name, np.dtype(f"u{size // len(_names(source))}")) for name in _names(source)]
        setters = list(map(self._setter, _names(target)))

        def move(threads):
            parts = np.stack(np.broadcast_arrays(*[get(threads) for get in getters]), 1).view(
                f"u{size // len(setters)}"
            )
            for put, part in zip(setters, parts.T, strict=True):
                put(threads, part.copy())

        return move

    def _ld(self, opcode, target, source):
        space = opcode.split(".")[1]
        dtype = dtype_of(opcode.rpartition(".")[2])
        setters = list(map(self._setter, _names(target)))
        if space == "param":
            return lambda threads: setters[0](threads, np.array([threads.arguments[source.strip("[]")]]).astype(dtype))
        address, size = self._address(source), dtype.itemsize * len(setters)

        def load(threads):
            at = address(threads)
            uniform = space == "global" and len(at) == 1
            if space == "global":
                values = threads.memory.read(at if uniform else threads.chosen(at), size)
            else:
                values = threads.shared.read(*map(threads.chosen, (at, threads.block, threads.thread)), size)
            for put, part in zip(setters, values.view(dtype).reshape(-1, len(setters)).T, strict=True):
                put(threads, part.copy() if uniform else threads.spread(part.copy()))

        assert space in ("global", "shared"), opcode
        return load

    def _st(self, opcode, target, source):
        space, dtype, address = opcode.split(".")[1], dtype_of(opcode.rpartition(".")[2]), self._address(target)
        getters = [self._getter(name, dtype) for name in _names(source)]

        def store(threads):
            values = np.stack([threads.chosen(get(threads)) for get in getters], 1).view(np.uint8).ravel()
            at, size = threads.chosen(address(threads)), dtype.itemsize * len(getters)
            if space == "global":
                threads.memory.write(at, values, size)
            else:
                threads.shared.write(at, threads.chosen(threads.block), threads.chosen(threads.thread), values, size)

        assert space in ("global", "shared"), opcode
        return store

    def _cp(self, opcode, *operands):
        """A copy counts as arrived only once its group has been waited for."""

        def commit(threads):
            assert not threads.others, "the simulator counts groups of copies for all threads together"
            threads.copies.append([])

        def wait(threads):
            while len(threads.copies) > int(operands[0]) + 1:
                for arrive in threads.copies.pop(0):
                    arrive()

        if "group" in opcode:
            return commit if "commit" in opcode else wait
        target, source, size = self._address(operands[0]), self._address(operands[1]), int(operands[2])

        def start(threads):
            values = threads.memory.read(threads.chosen(source(threads)), size).view(np.uint8)
            places = map(threads.chosen, (target(threads), threads.block, threads.thread))
            threads.copies[-1].append(threads.shared.write(*places, values, size, in_flight=True))

        return start

    def _mma(self, opcode, target, *sources):
        getters = [[self._getter(name, np.dtype("u4")) for name in _names(source)] for source in sources]
        setters = list(map(self._setter, _names(target)))

        def multiply(threads):
            results = multiply_matrices(opcode, *([threads.chosen(get(threads)) for get in x] for x in getters))
            for put, result in zip(setters, results, strict=True):
                put(threads, threads.spread(result))

        return multiply

    def _shfl(self, opcode, target, source, distance, *rest):
        assert (opcode, *rest) == ("shfl.sync.bfly.b32", "31", "-1")
        put, get = self._setter(target), self._getter(source, np.dtype("u4"))
        return lambda threads: put(
            threads, np.broadcast_to(get(threads), threads.count)[np.arange(threads.count) ^ int(distance)]
        )

    def _vote(self, opcode, target, source, members):
        assert (opcode, members) == ("vote.sync.ballot.b32", "-1")
        put, get = self._setter(target), self._getter(source, np.dtype(bool))
        return lambda threads: put(
            threads, np.packbits(np.broadcast_to(get(threads), threads.count), bitorder="little").view("u4").repeat(32)
        )

    def _bar(self, opcode, number):
        return lambda threads: threads.shared.barrier(np.unique(threads.chosen(threads.block)))


parse = lru_cache(maxsize=256)(Kernel)
