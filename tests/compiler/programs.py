"""Random programs, written as Python source so that a failure can be read and run by itself.

Each line is tried on the program's inputs as it is written, and dropped if it does not fit them.
`python -m tests.compiler.programs FIRST LAST [MODE]` checks those seeds, and shrinks what fails.
"""

import ast
import sys
import textwrap
import warnings
from dataclasses import dataclass, replace
from unittest import mock

import numpy as np

import probkit as pk
from tests.compiler.unrolled import UNROLLED

UNARY = """pk.sin({}); pk.tanh({}); pk.exp(-abs({})); pk.log1p(abs({})); pk.sqrt(abs({})); -{}
    pk.log({}); pk.sqrt({}); abs({}); pk.square({}); pk.cos({}); pk.atan({}); pk.expm1(pk.tanh({}))
    {} * 0.5; 1 - {}; {} + 2; {} ** 3; 1 / {}; {} * 0; {} * 1; {} / 3; pk.maximum({}, 0); {} > 0
    pk.clip({}, -1, 1); pk.isfinite({}); pk.isnan({}); pk.sign({}); pk.floor({}); ~{}; {} % 3
    {} // 2; {} >> 1; pk.stop_gradient({}); pk.real({}); pk.conj({}); pk.zeros_like({})"""
BINARY = """{} + {}; {} - {}; {} * {}; {} + {}; {} * {}; {} / (1 + abs({})); {} / {}; {} < {}
    pk.maximum({}, {}); pk.minimum({}, {}); pk.logaddexp({}, {}); pk.hypot({}, {}); {} & {}; {} ^ {}
    {} @ {}; {} @ {}; {}.T @ {}; {} @ {}.T; {}[..., None] * {}; pk.vecdot({}, {})
    pk.concat([{}, {}]); pk.concat([{}, {}], axis=-1); pk.stack([{}, {}], axis=-1)"""
VIEWS = """{}.T; {}.mT; {}.ravel(); {}[None]; {}[..., None]; {}[::-1]; {}[1:]; {}[..., ::2]; {}[-1]
    {}[:, 0]; {}[..., 1:-1]; {}.reshape(-1, 2); {}.reshape(3, -1); pk.moveaxis({}, 0, -1)
    pk.roll({}, 1, 0); pk.tile({}, 2); pk.repeat({}, 2, axis=0); pk.pad({}, (1, 0)); pk.tril({})
    pk.diagonal({}); pk.diff({}); pk.sort({}); pk.cumulative_sum({}, axis=0)
    pk.cumulative_sum({}, axis=-1); pk.astype({}, pk.float64)"""
REDUCTIONS = ["sum"] * 5 + ["mean", "max", "min", "any", "all", "argmax", "var"]
ROWS = [0, 1, 2, 3, 5, 7, 8, 9, 10, 16, 17, 33, 67, 130, 1031]
COLUMNS = [1, 2, 3, 4, 6, 8, 13, 40]
INTEGERS = ["int64", "int64", "int32", "int16", "int8", "uint8", "uint16", "uint32", "uint64"]
FLOATS = [["float64"]] * 6 + [["float32"], ["float32", "float64"], ["float16", "float32"]]
FLOATS += [["float64", "complex128"], ["float32", "complex64"]]
LARGEST = 50_000


def _templates(text):
    return [item.strip() for item in text.replace("\n", ";").split(";")]


def array(seed, shape, dtype, layout="C", broken=False):
    """One of a program's inputs."""
    rng = np.random.default_rng(seed)
    kind = np.dtype(dtype).kind
    if kind in "biu":
        x = rng.integers(-6 * (kind == "i"), 2 if kind == "b" else 7, shape).astype(dtype)
    else:
        x = np.array(
            rng.normal(size=shape) + (1j * rng.normal(size=shape) if kind == "c" else 0), dtype
        )
        if broken and kind == "f" and x.size:
            x.flat[rng.integers(x.size, size=2)] = rng.choice([np.nan, np.inf, -np.inf, 0.0], 2)
    if layout == "strided" and x.ndim:
        return np.repeat(x[::-1], 2, axis=0)[::-2]
    return x.copy("F" if layout == "F" else "C")


def total(x):
    """A real scalar that weights each element differently."""
    weights = np.cos(np.arange(x.size)).reshape(x.shape)
    return pk.sum(pk.real(x) * pk.asarray(weights, device=x.device))


def like(x, target):
    """`x` in the shape and dtype of `target`, and bounded, so that a loop may carry it."""
    x = pk.tanh(pk.real(x) if x.shape == target.shape else total(x))
    return pk.astype(pk.broadcast_to(x.to(target.device), target.shape), target.dtype)


def index(x, length):
    """Valid indices, negative ones among them, that depend on the integers `x`."""
    return pk.astype(x, pk.int64) % (2 * length) - length


def _namespace():
    return {"pk": pk, "np": np, "array": array, "total": total, "like": like, "index": index}


class _Block:
    """The body of a function under construction, with an example of each value in scope."""

    def __init__(self, rng, scope, names, depth, variables):
        self.rng, self.scope, self.names, self.depth = rng, dict(scope), names, depth
        self.variables = variables
        self.lines, self.made = [], []

    def choose(self, items):
        return items[self.rng.integers(len(items))]

    def value(self, kinds="biufc", axes=0):
        """The name of a value in scope, most likely a recent one."""
        names = [
            name
            for name, x in self.scope.items()
            if isinstance(x, pk.Tensor | pk.Variable) and x.dtype.kind in kinds and x.ndim >= axes
        ]
        if not names:
            raise ValueError("nothing suits")
        return names[-1 - int(len(names) * self.rng.random() ** 2)]

    def fill(self, count):
        for _ in range(8 * count):
            if len(self.made) >= count:
                break
            kinds = [self.unary] * 5 + [self.binary] * 9 + [self.view, self.reduce] * 4
            kinds += [self.product] * 3
            kinds += [self.where, self.gather, self.gather, self.scatter, self.update]
            kinds += [self.assign] * bool(self.variables)
            if self.depth:
                kinds += [self.cond, self.scan, self.loop, self.mapped, self.derived, self.derived]
            try:
                self.emit(*self.choose(kinds)())
            except (ValueError, TypeError, IndexError, OverflowError):
                continue
        return self

    def emit(self, expression, *preamble):
        name = f"v{next(self.names)}"
        lines = [*preamble, f"{name} = {expression}"]
        trial = dict(self.scope)
        exec("\n".join(lines), trial)
        if trial[name].size <= LARGEST:
            self.scope[name] = trial[name]
            self.lines += lines
            self.made.append(name)

    def template(self, text):
        chosen = self.choose(_templates(text))
        names = [self.value() for _ in range(chosen.count("{}"))]
        if np.prod([self.scope[name].size for name in names]) > 100 * LARGEST:
            raise ValueError("too large")
        return (chosen.format(*names),)

    def unary(self):
        return self.template(UNARY)

    def binary(self):
        return self.template(BINARY)

    def product(self):
        a, b = self.value(axes=1), self.value(axes=1)
        left, right = self.choose([a, f"{a}.T"]), self.choose([b, f"{b}.T"])
        inner = f"min({left}.shape[-1], {right}.shape[-2:][0])"
        rows = f"[:{inner}]" if self.scope[b].ndim == 1 else f"[..., :{inner}, :]"
        if self.scope[a].size * self.scope[b].size > 1000 * LARGEST:
            raise ValueError("too large")
        return (f"{left}[..., :{inner}] @ {right}{rows}",)

    def view(self):
        return self.template(VIEWS)

    def reduce(self):
        axis, keep = self.choose([None, 0, 0, -1, -1, 1, (0, -1)]), self.rng.random() < 0.3
        return (f"pk.{self.choose(REDUCTIONS)}({self.value(axes=1)}, {axis}, keepdims={keep})",)

    def where(self):
        return (f"pk.where({self.value('biuf')} > 0, {self.value()}, {self.value()})",)

    def key(self, x):
        first, second = (f"index({self.value('iu')}, {x}.shape[{axis}])" for axis in (0, -1))
        return self.choose([first, first, f"..., {second}", f"{first}, ..., {second}"])

    def gather(self):
        x = self.value(axes=1)
        return (f"{x}[{self.key(x)}]",)

    def scatter(self):
        x = self.value(axes=1)
        key, combine = self.key(x), self.choose(["add", "add", "set"])
        return (f"{x}.at[{key}].{combine}(like({self.value()}, {x}[{key}]))",)

    def update(self):
        x, key = self.value("fc", 1), self.choose(["0", "1:", "::2", "..., -1", "..., ::-1"])
        return (f"{x}.at[{key}].{self.choose(['add', 'set'])}(like({self.value()}, {x}[{key}]))",)

    def assign(self):
        v, method = self.choose(self.variables), self.choose(["assign", "assign_add"])
        if self.rng.random() < 0.3:
            return ("count.assign_add(1).value",)
        return (f"{v}.{method}(like({self.value()}, {v})).value",)

    def function(self, examples, result, *, assigns=True):
        """Define a function of arguments like `examples`. `result(block, *arguments)` ends it."""
        name, arguments = f"f{next(self.names)}", [f"a{next(self.names)}" for _ in examples]
        scope = self.scope | {a: eval(e, self.scope) for a, e in zip(arguments, examples)}
        block = _Block(self.rng, scope, self.names, self.depth - 1, self.variables * assigns)
        block.fill(self.rng.integers(1, 5))
        lines = [*block.lines, f"return {result(block, *arguments)}"]
        return name, f"def {name}({', '.join(arguments)}):", *[f"    {line}" for line in lines]

    def cond(self):
        x, target = self.value(), self.value("fc")
        end = lambda block, a: self.choose([f"like({block.value()}, {target})", target])
        (yes, *first), (no, *second) = self.function([x], end), self.function([x], end)
        return f"pk.cond(total({self.value()}) > 0.1, {yes}, {no}, {x})", *first, *second

    def scan(self):
        a, b, xs = self.value("fc"), self.value("fc"), f"{self.value(axes=1)}[:9]"

        def end(block, p, q, row):
            first = f"{p} / 2 + like({block.value()}, {p})"
            return f"({first}, {self.choose([q, f'like({p}, {q})'])}), {block.value()}"

        name, *lines = self.function([a, b, f"{xs}[0]"], end)
        options = f"{xs}, reverse={self.rng.random() < 0.3}"
        call = f"pk.scan(lambda c, x: {name}(*c, x), ({a}, {b}), {options})"
        return call + self.choose(["[0][0]", "[0][1]", "[1]"]), *lines

    def loop(self):
        x, trips = self.value("fc"), f"pk.sum({self.value('iu')}) % 4"
        end = lambda block, k, p: f"{k} + 1, {p} / 2 + like({block.value()}, {p})"
        name, *lines = self.function(["pk.asarray(0)", x], end)
        functions = f"lambda s: s[0] < {trips}, lambda s: {name}(*s)"
        return f"pk.while_loop({functions}, (pk.asarray(0), {x}))[1]", *lines

    def mapped(self):
        x, axis = self.value(axes=1), self.choose([0, 0, -1])
        if self.scope[x].shape[axis] > 70:
            raise ValueError("too slow")
        example = f"pk.take({x}, 0, axis={axis})"
        name, *lines = self.function([example], lambda block, a: block.value(), assigns=False)
        return f"pk.vmap({name}, {axis})({x})", *lines

    def derived(self):
        x = self.value("fc")
        name, *lines = self.function([x], lambda block, a: block.value())
        calls = [
            f"pk.grad(lambda x: total({name}(x)))({x})",
            f"pk.jvp({name}, ({x},), (pk.cos({x}),))[1]",
            f"pk.jit({name})({x})",
            f"(lambda f: f({x}) + f(pk.sin({x})))(pk.jit({name}))",
        ]
        return self.choose(calls), *lines


@dataclass(frozen=True)
class Program:
    """`body` computes `results` from `inputs`. `transforms` wrap it, innermost first."""

    setup: tuple[str, ...]
    inputs: tuple[str, ...]
    body: str
    results: tuple[str, ...]
    transforms: tuple[str, ...]
    eps: float

    def source(self):
        """Python that defines `f`, `args` and `variables`. The first argument is a real float."""
        body = textwrap.indent(f"{self.body}\nreturn [{', '.join(self.results)}]", "    ")
        names = ", ".join(self.inputs)
        lines = [*self.setup, f"def f({names}):", body, f"args = [{names}]"]
        return "\n".join(lines + [f"f = {name}(f)" for name in self.transforms])

    def run(self, mode, nudge=0.0):
        """The results and the variables' final values, with inputs disturbed by `nudge`.

        `mode` is "compiled", "interpreted", or "unrolled", in which nothing is traced.
        """
        library = UNROLLED if mode == "unrolled" else pk
        scope = namespace(library)
        if nudge:
            scope["array"] = lambda *a, **k: _disturbed(array(*a, **k), nudge)
        with _compiling(mode == "compiled"):
            exec(self.source(), scope)
            if mode == "compiled":
                results = pk.jit(scope["f"])(*scope["args"])
            else:
                results = scope["f"](*map(pk.asarray, scope["args"]))
        return [x.numpy() for x in [*results, *scope["variables"]]]


def namespace(library):
    """The names that a program's source needs."""
    transforms = {"jit": library.jit, "grad": _grad, "jvp": _jvp}
    return _namespace() | transforms | {"pk": library, "vmap": lambda f: _vmap(library, f)}


def _compiling(enabled):
    return mock.patch.dict("os.environ", {} if enabled else {"PROBKIT_JIT": "0"})


def _disturbed(x, nudge):
    if x.dtype.kind not in "fc":
        return x
    noise = np.random.default_rng(int(abs(nudge) * 2**60)).uniform(-nudge, nudge, x.shape)
    return np.asarray(x * (1 + noise), x.dtype)


def _grad(f):
    return lambda x, *rest: [pk.grad(lambda x: sum(map(total, f(x, *rest))))(x)]


def _jvp(f):
    return lambda x, *rest: pk.jvp(lambda x: f(x, *rest), (x,), (pk.cos(x),))[1]


def _vmap(library, f):
    return lambda x, *rest: library.vmap(lambda x: f(x, *rest))(pk.stack([x, 0.3 - x]))


TRANSFORMS = ("jit", "grad", "jvp", "vmap")


def generate(seed):
    """The program for a seed."""
    rng = np.random.default_rng(seed)
    choose = lambda items: items[rng.integers(len(items))]
    n, k, floats, broken = choose(ROWS), choose(COLUMNS), choose(FLOATS), rng.random() < 0.25
    shapes = [(n,), (n,), (n, k), (n, k), (k,), (k,), (), (n, 1), (k, k), (k, n), (2, n, k)]

    def data(dtype, shape=None):
        shape, layout = shape or choose(shapes), choose(["C", "C", "F", "strided"])
        return f"array({rng.integers(1000)}, {shape}, {dtype!r}, {layout!r}, {broken})"

    dtypes = [floats[0], choose(INTEGERS), choose(floats), choose([*floats, "bool", "int64"])]
    setup = [f"c = pk.asarray({data(choose(floats))})", f"i = pk.asarray({data('int64', (n,))})"]
    variables = ["w"] * (rng.random() < 0.3)
    if variables:
        setup += [f"w = pk.Variable({data(floats[0])})", "count = pk.Variable(0)"]
    setup += [f"variables = [{'w, count' if variables else ''}]"]
    inputs = tuple(f"x{i}" for i in range(len(dtypes)))
    setup += [f"{name} = {data(dtype)}" for name, dtype in reversed(list(zip(inputs, dtypes)))]
    scope = _namespace()
    exec("\n".join(setup), scope)
    scope |= {name: pk.asarray(scope[name]) for name in inputs}
    with _compiling(False):
        block = _Block(rng, scope, iter(range(10**9)), choose([0, 1, 1, 2]), variables)
        block.fill(rng.integers(2, 14))
    used = {node.id for node in ast.walk(ast.parse("\n".join(block.lines))) if _is_read(node)}
    results = [name for name in block.made if name not in used or rng.random() < 0.1]
    allowed = [name for name in TRANSFORMS if name != "vmap" or not variables]
    transforms = tuple(choose(allowed) for _ in range(choose([0, 1, 1, 2, 3])))
    eps = max(float(np.finfo(dtype).eps) for dtype in floats)
    return Program(
        tuple(setup), inputs, "\n".join(block.lines), (*results, "x0 * 1"), transforms, eps
    )


def _is_read(node):
    return isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load)


def _differs(a, b, tolerance):
    if a.dtype.kind not in "fc":
        return a != b
    if a.dtype.kind == "c":  # Libraries differ on which part of a complex infinity is NaN.
        a, b = (np.where(np.isfinite(x), x, np.nan) for x in (a, b))
    a, b = (x.astype(np.result_type(x.dtype, float)) for x in (a, b))
    scale = 1 + np.abs(b[np.isfinite(b)]).max(initial=0) ** 0.5
    return ~np.isclose(a, b, tolerance, tolerance * scale, equal_nan=True)


def disagreement(program, mode="compiled"):
    """How results in `mode` differ from interpreted ones by more than rounding; or None."""
    expected, found = program.run("interpreted"), program.run(mode)
    for i, (a, b) in enumerate(zip(found, expected, strict=True)):
        if (a.shape, a.dtype) != (b.shape, b.dtype):
            return f"result {i} is {a.dtype}{a.shape}, not {b.dtype}{b.shape}"
        tolerance = program.eps**0.6
        wrong = _differs(a, b, tolerance)
        # Where a few roundings in the inputs move the answer as much, it is no fault of either.
        for nudge in (2, 3, 5, 8, 13, 21):
            if wrong.any():
                moved = program.run("interpreted", nudge=nudge * program.eps)[i]
                wrong &= ~_differs(moved, b, tolerance / 4)
        if wrong.any():
            places = np.argwhere(wrong)[:3].tolist()
            return f"result {i} is {a[wrong][:3]}, not {b[wrong][:3]}, at {places}"
    return None


def _smaller(program):
    for i in range(len(program.transforms)):
        yield replace(program, transforms=program.transforms[:i] + program.transforms[i + 1 :])
    body = ast.parse(program.body)
    made = [node.targets[0].id for node in body.body if isinstance(node, ast.Assign)]
    if len(program.results) > 1:
        yield from (replace(program, results=(name,)) for name in program.results)
    elif program.results[0] in made:
        earlier = made[: made.index(program.results[0])]
        yield from (replace(program, results=(name,)) for name in earlier)
    statements = [n for n in ast.walk(body) if isinstance(n, ast.Assign | ast.FunctionDef)]
    lines = program.body.split("\n")
    for node in sorted(statements, key=lambda node: -node.lineno):
        yield replace(program, body="\n".join(lines[: node.lineno - 1] + lines[node.end_lineno :]))


def failure(program, mode):
    """What goes wrong when a valid program runs in `mode`, exceptions included; or None."""
    try:
        program.run("interpreted")
    except Exception:
        return None
    try:
        return disagreement(program, mode)
    except Exception as error:
        return repr(error)


def shrink(program, mode):
    """A program that still fails, from which no one line, result or transform can be dropped."""
    while smaller := next((p for p in _smaller(program) if failure(p, mode)), None):
        program = smaller
    return program


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    mode = sys.argv[3] if sys.argv[3:] else "compiled"
    for seed in range(int(sys.argv[1]), int(sys.argv[2])):
        print(seed, end=" ", file=sys.stderr, flush=True)
        program = generate(seed)
        try:
            program.run("interpreted")
        except Exception as error:
            print(
                f"\n# Seed {seed} fails in the interpreter: {error!r}\n{program.source()}",
                flush=True,
            )
        if failure(program, mode):
            program = shrink(program, mode)
            print(f"\n# Seed {seed}: {failure(program, mode)}\n{program.source()}", flush=True)
