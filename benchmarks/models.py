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
    updates, state = tx.update(jax.grad(loss)(params, batch), state, params)
    return optax.apply_updates(params, updates), state


def optax_minibatches(tx, loss, params, data, key, steps, batch_size):
    """Minibatch training as it is usually written: a scan over keys. Returns the parameters."""

    def step(carry, key):
        index = jax.random.randint(key, (batch_size,), 0, len(data[0]))
        return optax_step(tx, loss, *carry, jax.tree.map(lambda x: x[index], data)), None

    return jax.lax.scan(step, (params, tx.init(params)), jax.random.split(key, steps))[0][0]
