"""Train a small convolutional network on scikit-learn's 1,797 handwritten digits."""

import numpy as np
from sklearn.datasets import load_digits

import probkit as pk
from probkit import nn, optim

EPOCHS, BATCH, HELD_OUT = 15, 32, 450


def main():
    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images = (digits.images[order, ..., None] / 16).astype(np.float32)  # (1797, 8, 8, 1)
    labels = digits.target[order]
    train = images[HELD_OUT:], labels[HELD_OUT:]

    rng = pk.random.Generator(0)
    net = nn.Sequential(
        nn.Conv2D(1, 16, 3, seed=rng),
        nn.relu,
        nn.Conv2D(16, 32, 3, seed=rng),
        nn.relu,
        nn.max_pool,
        nn.flatten,
        nn.Dropout(0.25, seed=rng),
        nn.Dense(4 * 4 * 32, 10, seed=rng),
    )

    def loss(x, y):
        return nn.softmax_cross_entropy(net(x, training=True), y).mean()

    steps = EPOCHS * (len(train[0]) // BATCH)
    optimizer = optim.AdamW(net.variables, optim.cosine_decay(1e-2, steps))
    for epoch in range(1, EPOCHS + 1):
        batches = nn.batches(*train, size=BATCH, drop_last=True, seed=rng)
        losses = [float(optimizer.step(loss, x, y)) for x, y in batches]
        print(f"epoch {epoch:2}: loss {np.mean(losses):.4f}")

    guesses = net(images[:HELD_OUT]).argmax(axis=1).numpy()
    accuracy = np.mean(guesses == labels[:HELD_OUT])
    print(f"accuracy on {HELD_OUT} held-out digits: {accuracy:.1%}")
    return accuracy


if __name__ == "__main__":
    main()
