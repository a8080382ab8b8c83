"""Losses as a user writes them, with synthetic data."""

import jax
import jax.numpy as jnp
import numpy as np
import optax


def classification(n, d, classes=2, seed=0, dtype=np.float32):
    """Gaussian features, and labels from a noisy linear rule: +-1 for two classes."""
    rng = np.random.default_rng(seed)
    X = rng.standard_normal((n, d), dtype)
    scores = X @ rng.standard_normal((d, classes), dtype) * 3 / np.sqrt(d) + rng.gumbel(size=(n, classes))
    labels = scores.argmax(1)
    return jnp.asarray(X), jnp.asarray((2 * labels - 1).astype(dtype) if classes == 2 else labels)


def logistic_loss(w, batch):
    X, y = batch
    return jnp.mean(jax.nn.softplus(-y * (X @ w))) + 5e-4 * jnp.sum(w**2)


def mlp_init(key, sizes):
    keys = jax.random.split(key, len(sizes) - 1)
    return [
        {"w": jax.random.normal(k, (a, b)) / np.sqrt(a), "b": jnp.zeros(b)}
        for k, a, b in zip(keys, sizes, sizes[1:], strict=False)
    ]


def mlp_loss(layers, batch):
    h, labels = batch
    for layer in layers[:-1]:
        h = jax.nn.relu(h @ layer["w"] + layer["b"])
    return optax.softmax_cross_entropy_with_integer_labels(h @ layers[-1]["w"] + layers[-1]["b"], labels).mean()


def optax_step(tx, loss, params, state, batch):
    """The next parameters and state, and the loss to log."""
    value, grad = jax.value_and_grad(loss)(params, batch)
    updates, state = tx.update(grad, state, params)
    return (optax.apply_updates(params, updates), state), value


def optax_minibatches(tx, loss, params, data, key, steps, batch_size):
    """Minibatch training in its fastest form: a scan over row indices that are drawn beforehand. It logs its loss."""

    def step(carry, index):
        return optax_step(tx, loss, *carry, jax.tree.map(lambda x: x[index], data))

    indices = jax.random.randint(key, (steps, batch_size), 0, len(data[0]))
    (params, _), losses = jax.lax.scan(step, (params, tx.init(params)), indices)
    return params, losses


def trained_loss(tx, loss, params, data, key, steps, batch_size):
    """The loss on all the rows after such a run, and the losses that it logged."""
    params, losses = optax_minibatches(tx, loss, params, data, key, steps, batch_size)
    return loss(params, data), losses


def digits():
    """scikit-learn's 1797 digits, as (training, validation)."""
    from sklearn.datasets import load_digits

    X, y = load_digits(return_X_y=True)
    order = np.random.default_rng(0).permutation(len(y))
    X, y = (X[order] / 16).astype(np.float32), y[order].astype(np.int32)
    return (X[:1200], y[:1200]), (X[1200:], y[1200:])


def cnn_init(key):
    shapes = (3, 3, 1, 16), (3, 3, 16, 32), (7 * 7 * 32, 10)
    keys = jax.random.split(key, 3)
    return [jax.random.normal(k, shape) / np.sqrt(np.prod(shape[:-1])) for k, shape in zip(keys, shapes, strict=True)]


def cnn_loss(params, batch):
    """Two convolutions, each with a mean over 2 x 2 pixels, on images of 28 x 28."""
    h, labels = batch
    for kernel in params[:-1]:
        h = jax.lax.conv_general_dilated(h, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC"))
        h = jax.lax.reduce_window(jax.nn.relu(h), 0.0, jax.lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 4
    return optax.softmax_cross_entropy_with_integer_labels(h.reshape(len(h), -1) @ params[-1], labels).mean()


def images(n):
    rng = np.random.default_rng(0)
    labels = rng.integers(10, size=n, dtype=np.int32)
    patterns = rng.standard_normal((10, 28, 28, 1), np.float32)
    return jnp.asarray(patterns[labels] + rng.standard_normal((n, 28, 28, 1), np.float32)), jnp.asarray(labels)


def transformer_init(key, width=64, depth=2, vocabulary=64, length=32):
    keys = iter(jax.random.split(key, 3 + 4 * depth))

    def matrix(rows, columns):
        return jax.random.normal(next(keys), (rows, columns)) / np.sqrt(rows)

    shapes = {"attend": (1, 3), "merge": (1, 1), "up": (1, 4), "down": (4, 1)}
    return {
        "tokens": matrix(vocabulary, width),
        "positions": matrix(length, width),
        "layers": [{name: matrix(a * width, b * width) for name, (a, b) in shapes.items()} for _ in range(depth)],
        "output": matrix(width, vocabulary),
    }


def transformer_loss(params, tokens):
    """A causal transformer with four heads, which predicts each next token."""
    h = params["tokens"][tokens[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        q, k, v = jnp.split((jax.nn.standardize(h) @ layer["attend"]).reshape(*h.shape[:2], 12, -1), 3, axis=2)
        h += jax.nn.dot_product_attention(q, k, v, is_causal=True).reshape(h.shape) @ layer["merge"]
        h += jax.nn.gelu(jax.nn.standardize(h) @ layer["up"]) @ layer["down"]
    logits = jax.nn.standardize(h) @ params["output"]
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()


def sequences(n, vocabulary=64, length=32, seed=0):
    """Random walks over the vocabulary."""
    rng = np.random.default_rng(seed)
    moves = rng.integers(4, size=(n, length + 1))
    return jnp.asarray((rng.integers(vocabulary, size=(n, 1)) + moves.cumsum(1)) % vocabulary, jnp.int32)
