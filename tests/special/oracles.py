"""The tails of the gamma and beta laws in mpmath, at shapes where its own functions give up."""

from mpmath import mp, mpf

DIGITS = 70


def _fraction(term):
    """1 / (1 + term(1) / (1 + term(2) / ...)), from the back, doubling its length to the end."""
    length, last = 16, mp.inf
    while True:
        value = mpf(1)
        for k in range(length, 0, -1):
            value = 1 + term(k) / value
        if abs(value - last) < abs(value) * mpf(10) ** -48:
            return 1 / value
        length, last = 2 * length, value


def _integral(log_density, x, step):
    """The log of the mass within 20 steps of x, for a bell of about that width."""
    top = log_density(x)
    rule = mp._gauss_legendre.get_nodes(0, 20, 5, mp.prec)
    mass = mp.fsum(w * mp.exp(log_density(x + step * t) - top) for t, w in rule)
    return top + mp.log(mass * abs(step))


def _side(log_tail, wanted):
    return log_tail if wanted else mp.log1p(-mp.exp(log_tail))


def log_gamma_tail(a, x, upper=False):
    normaliser = mp.loggamma(a)
    log_density = lambda t: (a - 1) * mp.log(t) - t - normaliser
    below = x < max(a, 3)
    if a > 5000 and abs(x - a) < 5 * mp.sqrt(a):
        tail = _integral(log_density, x, mp.sqrt(a) * (-1 if below else 1))
    elif below:
        term = lambda k: (-(a + k // 2) if k % 2 else k // 2) * x / ((a + k - 1) * (a + k))
        tail = log_density(x) + mp.log(x / a * _fraction(term))
    else:
        tail = log_density(x) + mp.log(_fraction(lambda k: (k // 2 + k % 2 * (1 - a)) / x))
    return _side(tail, below != upper)


def log_beta_tail(a, b, x, upper=False):
    if x > (a + 1) / (a + b + 2):
        a, b, x, upper = b, a, 1 - x, not upper
    n = a + b
    normaliser = mp.loggamma(a) + mp.loggamma(b) - mp.loggamma(n)
    log_density = lambda t: (a - 1) * mp.log(t) + (b - 1) * mp.log1p(-t) - normaliser
    spread = mp.sqrt(a * b / n**3)
    if min(a, b) > 5000 and a / n - x < 5 * spread:
        return _side(_integral(log_density, x, -spread), not upper)

    def term(k):
        m = k // 2
        return (-(a + m) * (n + m) if k % 2 else m * (b - m)) * x / ((a + k - 1) * (a + k))

    return _side(log_density(x) + mp.log(x * (1 - x) / a * _fraction(term)), not upper)


def derivative(function, args, wrt):
    """A mixed partial derivative by central differences, which 70 digits make exact enough."""
    if not wrt:
        return function(*args)
    i, scale = wrt[0], abs(args[wrt[0]])
    step = min(scale, mp.sqrt(scale), abs(1 - scale) or 1) * mpf(10) ** -14
    high, low = (
        derivative(function, [*args[:i], args[i] + h, *args[i + 1 :]], wrt[1:])
        for h in (step, -step)
    )
    return (high - low) / (2 * step)
