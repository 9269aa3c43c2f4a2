"""What PTX's arithmetic instructions compute, after the PTX ISA's manual. An array has a value for each thread."""

import operator
from functools import partial

import numpy as np


def dtype_of(name):
    """Of "s32", "b16" or "pred"."""
    return np.dtype(bool if name == "pred" else f"{ {'b': 'u', 's': 'i'}.get(name[0], name[0]) }{int(name[1:]) // 8}")


def _wider(x):
    return x.astype(f"{x.dtype.kind}{2 * x.itemsize}" if x.itemsize < 8 else object)


def _product(half, a, b):
    if half == "wide":
        return _wider(a) * _wider(b)
    return (_wider(a) * _wider(b) >> 8 * a.itemsize).astype(a.dtype) if half == "hi" else a * b


def _shift(left, a, count):
    """A count past the width is that width."""
    bits = 8 * a.itemsize
    held = np.minimum(count, bits - 1).astype(a.dtype)
    result = a << held if left else a >> held
    return result if count.max() < bits or (a.dtype.kind == "i" and not left) else np.where(count < bits, result, 0 * a)


def _quotient(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def _fma(a, b, c):
    wide = np.longdouble if a.itemsize == 8 else np.float64
    return (a.astype(wide) * b + c).astype(a.dtype)


def _extract(a, start, length):
    bits = 8 * a.itemsize
    return _shift(False, _shift(True, a, bits - start - length), bits - length)


def _insert(field, base, start, length):
    mask = ((np.uint64(1) << length.astype(np.uint64)) - np.uint64(1) << start.astype(np.uint64)).astype(base.dtype)
    return base & ~mask | _shift(True, field, start) & mask


def _permute(a, b, picks):
    """A digit from 8 on gives its byte's sign in all eight bits."""
    result = np.uint32(0)
    for place in range(4):
        digit = picks >> 4 * place
        byte = (
            np.where(digit & 4, b, a) >> 8 * (digit & 3)
            if len(picks) > 1
            else (b if digit & 4 else a) >> 8 * (digit & 3)
        )
        byte = np.where(digit & 8, (byte >> 7 & 1) * 255, byte & 255) if (digit & 8).any() else byte & 255
        result = result | byte << 8 * place
    return result


def _bytes(word, signed):
    return np.ascontiguousarray(word).view("i1" if signed else "u1").reshape(-1, 4)


def _dot4(a, b, c):
    products = _bytes(a, a.dtype.kind == "i").astype(np.int32) * _bytes(b, b.dtype.kind == "i")
    return c + products[:, 0] + products[:, 1] + products[:, 2] + products[:, 3]


def _pack(dtype, a, b, c):
    high, low = (x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).view(np.uint32) & 255 for x in (a, b))
    return c << 16 | high << 8 | low


def _convert(target, modifiers, x):
    rounding = {"rzi": np.trunc, "rni": np.rint, "rmi": np.floor, "rpi": np.ceil}
    x = next((round(x) for name, round in rounding.items() if name in modifiers), x)
    if x.dtype.kind == "f" and target.kind != "f":  # which saturates
        x = np.nan_to_num(x.astype(np.longdouble)).clip(np.iinfo(target).min, np.iinfo(target).max)
    return x.astype(target)


def _compare(name, a, b):
    if a.dtype.kind != "f":
        return getattr(operator, {"lo": "lt", "ls": "le", "hi": "gt", "hs": "ge"}.get(name, name))(a, b)
    unordered = np.isnan(a) | np.isnan(b)
    if name in ("nan", "num"):
        return unordered == (name == "nan")
    return np.where(unordered, len(name) == 3, getattr(operator, name[:2])(a, b))


def _leading_zeros(a):
    return np.array([8 * a.itemsize - x.bit_length() for x in a.tolist()], np.uint32)


def _funnel(left, wraps, low, high, count):
    count = (count & 31 if wraps else np.minimum(count, 32)).astype(np.uint64)
    both = high.astype(np.uint64) << np.uint64(32) | low
    return ((both << count) >> np.uint64(32) if left else both >> count).astype(np.uint32)


_ALIKE = {  # all operands have the instruction's type
    **{"add": np.add, "sub": np.subtract, "neg": np.negative, "abs": np.abs, "div": _quotient, "rem": np.fmod},
    **{"and": operator.and_, "or": operator.or_, "xor": operator.xor, "not": operator.invert},
    **{"min": np.fmin, "max": np.fmax, "fma": _fma, "sqrt": np.sqrt, "rcp": np.reciprocal},
    **{"copysign": lambda sign, x: np.copysign(x, sign), "prmt": _permute, "clz": _leading_zeros, "mov": lambda x: x},
}
_UNDERSTOOD = {"rn", "rzi", "rni", "rmi", "rpi", "lo", "hi", "wide", "to", "global"}


def lookup(opcode):
    """A function, and the types in which it takes its operands."""
    if opcode == "cvt.rn.f16x2.f32":
        return lambda high, low: np.stack(np.broadcast_arrays(low, high), 1).astype("f2").view("u4")[:, 0], [
            np.dtype("f4")
        ] * 2
    name, *modifiers = opcode.split(".")
    types = [dtype_of(x) for x in modifiers if x == "pred" or x[1:].isdigit()]
    modifiers, own, count = [x for x in modifiers if x != "pred" and not x[1:].isdigit()], types[-1], np.dtype("u4")
    if name == "setp":
        return partial(_compare, *modifiers), [own] * 2
    if name == "shf":
        return partial(_funnel, "l" in modifiers, "wrap" in modifiers), [own] * 3
    if opcode.startswith("cvt.pack.sat"):
        return partial(_pack, types[0]), [types[1], types[1], own]
    if name in ("min", "max") and modifiers == ["NaN"]:
        return getattr(np, f"{name}imum"), [own] * 2
    if opcode.endswith("x2") or not _UNDERSTOOD.issuperset(modifiers):
        raise NotImplementedError(opcode)
    half, addend = modifiers[0] if modifiers else "", _wider(np.zeros(0, own)).dtype if "wide" in modifiers else own
    special = {
        "mul": (partial(_product, half), [own] * 2),
        "mad": (lambda a, b, c: _product(half, a, b) + c, [own, own, addend]),
        "shl": (partial(_shift, True), [own, count]),
        "shr": (partial(_shift, False), [own, count]),
        "bfe": (_extract, [own, count, count]),
        "bfi": (_insert, [own, own, count, count]),
        "selp": (lambda a, b, condition: np.where(condition, a, b), [own, own, np.dtype(bool)]),
        "dp4a": (_dot4, [*types, np.dtype("i4")]),
        "cvt": (partial(_convert, types[0], modifiers), [own]),
        "cvta": (lambda x: x, [own]),
    }
    return special[name] if name in special else (_ALIKE[name], [own] * 3)


def multiply_matrices(opcode, a, b, c):
    """`mma.sync` for whole warps. Each operand is a list of registers, and so is the result."""
    sums, a_type, b_type = opcode.split(".")[-4:-1]
    lane = np.arange(32)
    group, member = lane >> 2, lane % 4

    def elements(registers, name):
        """[warp, lane, element]."""
        words = np.stack(registers, -1)
        values = (words & 0xFFFFE000).view(np.float32) if name == "tf32" else words.view(dtype_of(name))
        return values.reshape(-1, 32, values.shape[-1])

    def matrix(values, rows, columns):
        order = np.argsort((rows * (columns.max() + 1) + columns).ravel())
        return values.reshape(len(values), -1)[:, order].reshape(len(values), rows.max() + 1, -1).astype(np.float32)

    # The manual's formulas for element i, written once for the 4, 2 or 1 elements that a register holds.
    a, b = elements(a, a_type), elements(b, b_type)
    per, g, t = b.shape[-1] // 2, group[:, None], member[:, None]
    i, j, k = np.arange(4 * per), np.arange(2 * per), np.arange(4)
    left = matrix(a, g + 8 * (i // per % 2), t * per + i % per + 4 * per * (i >= 2 * per))
    right = matrix(b, t * per + j % per + 4 * per * (j >= per), g + 0 * j)
    products = (left @ right)[:, g + 8 * (k >= 2), t * 2 + k % 2].reshape(-1, 4)  # which is exact for bytes
    return [c[at].view(dtype_of(sums)) + products[:, at].astype(dtype_of(sums)) for at in k]
