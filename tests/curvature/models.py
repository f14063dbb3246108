"""Small float64 models, and dense matrices for them built without probkit's derivatives."""

import numpy as np
from scipy import special

import probkit as pk
from probkit import distributions as dist


def variables(*shapes, seed=0):
    random = np.random.default_rng(seed)
    return [pk.Variable(random.normal(size=shape) * 0.5) for shape in shapes]


def normal(*shape, seed=1):
    return np.random.default_rng(seed).normal(size=shape)


def jacobian(function, variables, h=1e-3):
    """The derivative of `function()` in the flattened variables, by sixth-order differences."""
    columns = []
    for variable in variables:
        start = variable.numpy()
        for unit in np.eye(variable.size):
            total = 0
            for k, weight in [(1, 45), (2, -9), (3, 1), (-1, -45), (-2, 9), (-3, -1)]:
                variable.assign(start + k * h * unit.reshape(start.shape))
                total = total + weight * np.asarray(function())
            columns.append(total / (60 * h))
        variable.assign(start)
    return np.stack(columns, axis=-1)


def normal_fisher(model, variables, x):
    """The Fisher information of a unit Normal about `model(x)`."""
    j = jacobian(lambda: model(pk.asarray(x)), variables)
    j = j.reshape(-1, j.shape[-1])
    return j.T @ j / len(x)


def block_diagonal(matrix, operator):
    """`matrix` with zeros outside the operator's blocks."""
    owner = {v: i for i, block in enumerate(operator.blocks) for v in block.variables}
    labels = np.concatenate([[owner[v]] * v.size for v in operator.variables])
    return matrix * (labels == labels[:, None])


def _student(z):
    df, scale = 2 + np.exp(z[2]), np.exp(z[1])
    half = special.polygamma(1, df / 2) - special.polygamma(1, (df + 1) / 2)
    of_df = half / 4 - (df + 5) / (2 * df * (df + 1) * (df + 3))
    mixed = -2 / ((df + 1) * (df + 3)) * (df - 2)
    return np.array(
        [
            [(df + 1) / (df + 3) / scale**2, 0, 0],
            [0, 2 * df / (df + 3), mixed],
            [0, mixed, of_df * (df - 2) ** 2],
        ]
    )


def _beta(z):
    ab = np.exp(z[:2])
    inner = np.diag(special.polygamma(1, ab)) - special.polygamma(1, ab.sum())
    return np.pad(inner * np.outer(ab, ab), (0, 1))


def _categorical(z):
    p = special.softmax(z)
    return np.diag(p) - np.outer(p, p)


# A distribution of three outputs a row, and one row's Fisher information in those outputs.
LIKELIHOODS = {
    "normal": (
        lambda z: dist.Normal(z[:, :2], pk.exp(z[:, 2:])),
        lambda z: np.diag([np.exp(-2 * z[2])] * 2 + [4]),
    ),
    "categorical": (lambda z: dist.Categorical(logits=z), _categorical),
    "probs": (lambda z: dist.Categorical(probs=pk.special.softmax(z, axis=-1)), _categorical),
    "bernoulli": (
        lambda z: dist.Independent(dist.Bernoulli(logits=z), 1),
        lambda z: np.diag(special.expit(z) * special.expit(-z)),
    ),
    "poisson": (lambda z: dist.Poisson(pk.exp(z)), lambda z: np.diag(np.exp(z))),
    "student_t": (
        lambda z: dist.StudentT(2 + pk.exp(z[:, 2]), z[:, 0], pk.exp(z[:, 1])),
        _student,
    ),
    "beta": (lambda z: dist.Beta(pk.exp(z[:, 0]), pk.exp(z[:, 1])), _beta),
}


class Network:
    """Two inputs, three tanh units, three outputs, and a likelihood."""

    def __init__(self, likelihood="normal"):
        self.variables = variables((2, 3), (3,), (3, 3), (3,))
        self.head, self.information = LIKELIHOODS[likelihood]

    def outputs(self, x):
        w, b, u, c = self.variables
        return pk.tanh(x @ w + b) @ u + c

    def __call__(self, x):
        return self.head(self.outputs(x))

    def fisher(self, x):
        j = jacobian(lambda: self.outputs(x), self.variables)
        inner = [self.information(z) for z in self.outputs(x).numpy()]
        return np.einsum("nia,nij,njb->ab", j, inner, j) / len(x)
