"""probkit with its tracing functions replaced by plain Python: an oracle for their rules."""

from types import SimpleNamespace

import probkit as pk
from probkit.core import tree


def _values(xs):
    return tree.map(pk.asarray, xs)


def _stack(items):
    return tree.map(lambda *xs: pk.stack(xs), *items)


def cond(pred, if_true, if_false, *operands):
    return _values((if_true if pred else if_false)(*_values(operands)))


def while_loop(keep_going, body, carry):
    carry = _values(carry)
    while keep_going(carry):
        carry = _values(body(carry))
    return carry


def scan(step, carry, xs, reverse=False):
    carry, ys, order = _values(carry), [], -1 if reverse else 1
    for x in xs[::order]:
        carry, y = _values(step(carry, x))
        ys.append(y)
    return carry, _stack(ys[::order])


def vmap(f, axis=0):
    return lambda xs: _stack([f(x) for x in pk.unstack(xs, axis=axis)])


def jit(f):
    return lambda *args: _values(f(*args))


_REPLACED = {f.__name__: f for f in (cond, while_loop, scan, vmap, jit)}
UNROLLED = SimpleNamespace(**(vars(pk) | _REPLACED))
