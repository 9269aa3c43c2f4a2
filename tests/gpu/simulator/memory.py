"""A simulated GPU's memory, which checks every access to the byte."""

import numpy as np

_NOISE = np.random.default_rng(1).integers(0, 256, 65537, np.uint8)
_GAP = 1 << 33  # between allocations, which no 32-bit offset can cross


class Fault(AssertionError):
    """What a GPU would report as an error, or get wrong in silence."""


def _check_aligned(addresses, size):
    if int(np.bitwise_or.reduce(addresses)) % size:
        raise Fault(f"a misaligned access of {size} bytes")


def _cells(array, size):
    """An array of bytes as one of opaque elements, which NumPy gathers fastest."""
    return array.view(f"u{size}" if size <= 8 else "c16")


class Global:
    """Allocations start with noise. Their addresses are none of the host's."""

    def __init__(self):
        self._allocations, self._made = {}, 0
        self._reads, self._writes = set(), set()

    def meter(self):
        """A function that gives how many of the bytes that are allocated from now on are still in use."""
        first = self._made
        return lambda: sum(size for number, (_, size) in list(self._allocations.items()) if number > first)

    def allocate(self, size):
        self._made += 1
        self._allocations[self._made] = np.resize(_NOISE, size + -size % 16), size
        return self._made * _GAP

    def free(self, address):
        del self._allocations[address // _GAP]

    def bytes(self, address, size):
        number, start = divmod(address, _GAP)
        data, whole = self._allocations.get(number, (None, -1))
        if start + size > whole:
            raise Fault(f"{size} bytes at offset {start} of {whole if whole >= 0 else 'no'} allocated bytes")
        return data[start : start + size]

    def _parts(self, addresses, size, log):
        """For each allocation that they meet: which of the addresses, its elements, and their indices."""
        _check_aligned(addresses, size)
        low, high = int(addresses.min()), int(addresses.max())
        if low // _GAP != high // _GAP:
            first = addresses < np.uint64((low // _GAP + 1) * _GAP)
            for chosen in first, ~first:
                for within, *rest in self._parts(addresses[chosen], size, log):
                    yield np.flatnonzero(chosen)[within], *rest
            return
        self.bytes(low, high + size - low)
        log.add((low, high + size))
        indices = (addresses.view(np.int64) & (_GAP - 1)) >> size.bit_length() - 1
        yield slice(None), _cells(self._allocations[low // _GAP][0], size), indices

    def read(self, addresses, size):
        result = _cells(np.empty(len(addresses) * size, np.uint8), size)
        for chosen, cells, indices in self._parts(addresses, size, self._reads):
            result[chosen] = cells[indices]
        return result

    def write(self, addresses, values, size):
        for chosen, cells, indices in self._parts(addresses, size, self._writes):
            cells[indices] = _cells(values, size)[chosen]

    def end_kernel(self):
        """Its threads run in no order, and read through a cache that sees no writes."""
        reads, writes, self._reads, self._writes = self._reads, self._writes, set(), set()
        if writes:
            start, stop = min(low for low, _ in writes), max(high for _, high in writes)
            if any(low < stop and start < high for low, high in reads):
                raise Fault("a kernel reads memory that it writes")


_NOBODY, _UNWRITTEN, _SEVERAL, _IN_FLIGHT = -1, -2, -3, -4


class Shared:
    """The shared memory of some blocks. For each byte it knows the threads that used it since the last barrier."""

    def __init__(self, blocks, variables):
        """`variables` has the start and the end of each."""
        self._variables, self._size = variables, max((end for _, end in variables), default=0) + 15 & -16
        self._data = np.zeros(blocks * self._size, np.uint8)
        self._writer, self._reader = (np.full(self._data.size, x, np.int16) for x in (_UNWRITTEN, _NOBODY))

    def _locate(self, addresses, blocks, size):
        _check_aligned(addresses, size)
        low, high = int(addresses.min()), int(addresses.max()) + size
        if not any(start <= low and high <= end for start, end in self._variables):
            raise Fault(f"bytes {low} to {high} are in no shared variable")
        return (addresses.view(np.int64) + blocks * self._size) // size

    def read(self, addresses, blocks, threads, size):
        at, threads = self._locate(addresses, blocks, size), threads[:, None]
        writers, readers = self._writer.reshape(-1, size)[at], self._reader.reshape(-1, size)
        if not ((writers == _NOBODY) | (writers == threads)).all():
            raise Fault("a read of shared memory that is unwritten, or whose write no barrier has followed")
        before = readers[at]
        readers[at] = np.where((before == _NOBODY) | (before == threads), threads, _SEVERAL)
        return _cells(self._data, size)[at]

    def write(self, addresses, blocks, threads, values, size, in_flight=False):
        """Gives a function that says that a copy in flight has arrived."""
        at, threads = self._locate(addresses, blocks, size), threads[:, None]
        writers, readers = self._writer.reshape(-1, size), self._reader.reshape(-1, size)[at]
        if not ((readers == _NOBODY) | (readers == threads)).all():
            raise Fault("a write to shared memory that another thread has read since the last barrier")
        if not (np.isin(writers[at], (_NOBODY, _UNWRITTEN)) | (writers[at] == threads)).all():
            raise Fault("two writes to shared memory with no barrier between them")
        writers[at] = threads
        if (writers[at] != threads).any():
            raise Fault("two threads write to the same shared memory")
        if in_flight:
            writers[at] = _IN_FLIGHT
        _cells(self._data, size)[at] = _cells(values, size)
        return lambda: writers.__setitem__(at, threads)

    def barrier(self, blocks):
        writers, readers = (x.reshape(-1, self._size) for x in (self._writer, self._reader))
        writers[blocks], readers[blocks] = np.minimum(writers[blocks], _NOBODY), _NOBODY
