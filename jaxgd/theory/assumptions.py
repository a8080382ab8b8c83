"""Checks of what a theorem assumes, by sampling. A violation refutes the assumption. Passing is evidence, not proof.

Each check takes `f(params, *args)` and a pytree `x0`, and looks at `samples=1000` pairs of points within `radius=1` of
`x0`, drawn from `seed=0`. It runs eagerly, allows for rounding in the precision of `x0`, and skips points where f is
not finite.
"""

import dataclasses
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import numpy as np

from jaxgd import _checks
from jaxgd._tree import Tree
from jaxgd.theory import _constants
from jaxgd.theory._landscape import Landscape, floats

type Function = Callable[..., jax.Array]
ROUNDING = 32  # the error allowed in a value of f, in machine epsilons of its scale


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Evidence:
    """What a check found. It is true if no sample broke the inequality, which does not prove that none can."""

    inequality: str
    samples: int  # those at which f was finite
    violation: dict[str, Any] | None  # the points, by their names in `inequality`, that break it most clearly
    excess: float  # left side minus right side there; 0 with no violation

    def __bool__(self) -> bool:
        return self.violation is None

    def __repr__(self) -> str:
        if self.violation is None:
            return f"{self.inequality} held on {self.samples} samples. This is evidence, not proof."
        points = ", ".join(f"{name} = {point}" for name, point in self.violation.items())
        return f"{self.inequality} fails by {self.excess:.3g} at {points}."


class Sample(NamedTuple):
    """One side of an inequality minus the other, and what it was computed from."""

    excess: float
    points: dict[str, np.ndarray]
    weights: np.ndarray | None = None


class Meter:
    """Evaluates f, and adds up the size of what it has returned, which sets the allowance for rounding."""

    def __init__(self, landscape: Landscape, typical: float) -> None:
        self.landscape = landscape
        self.scale = typical

    def __call__(self, x: np.ndarray) -> tuple[float, np.ndarray]:
        value, grad = self.landscape.value_and_grad(x)
        self.scale += abs(value) + np.nansum(np.abs(grad * x))
        return value, grad


def _search(
    inequality: str,
    test: Callable[[Meter, np.ndarray, np.ndarray], Sample],
    f: Function,
    x0: Tree,
    *,
    radius: float = 1.0,
    samples: int = 1000,
    seed: int = 0,
    args: tuple[Any, ...] = (),
) -> Evidence:
    """Apply `test` to pairs of points, and keep the sample that breaks the inequality most clearly."""
    samples = _checks.count("samples", samples, least=1)
    landscape = Landscape(f, x0, _constants.positive("radius", radius), seed, args)
    worst = None
    clearest = ROUNDING * landscape.eps  # the excess to beat, as a share of the size of f
    finite = 0
    with np.errstate(all="ignore"):
        typical = landscape.typical_size()
        for x, y in landscape.pairs(samples):
            meter = Meter(landscape, typical)
            sample = test(meter, x, y)
            if np.isfinite(sample.excess):
                finite += 1
                if sample.excess > clearest * meter.scale:
                    worst = sample
                    clearest = np.divide(sample.excess, meter.scale)
    if not finite:
        raise ValueError(f"f or its gradient is not finite at any sample within radius = {radius:g} of x0")
    if worst is None:
        return Evidence(inequality, finite, None, 0.0)
    violation = {name: landscape.tree(point) for name, point in worst.points.items()}
    if worst.weights is not None:
        violation["w"] = worst.weights
    return Evidence(inequality, finite, violation, float(worst.excess))


def _bregman(f: Meter, x: np.ndarray, y: np.ndarray) -> float:
    """The height of f(y) above the tangent at x."""
    f_x, g = f(x)
    f_y, _ = f(y)
    return f_y - f_x - g @ (y - x)


def _jensen(f: Meter, **points: np.ndarray) -> Sample:
    """f at a random weighted mean of the points, minus that mean of its values."""
    x = np.stack(list(points.values()))
    w = f.landscape.rng.dirichlet(np.ones(len(points)))
    at_mean, _ = f(w @ x)
    values = [f(point)[0] for point in x]
    return Sample(at_mean - float(w @ values), points, w)


def check_convex(f: Function, x0: Tree, **sampling: Any) -> Evidence:
    """Test that f is convex: look for a chord that passes below it.

    Args:
        f: a function `f(params, *args)`.
        x0: the pytree to look around.
        **sampling: `radius=1` around `x0`, `samples=1000` pairs of points, `seed=0`, and `args=()` for f. Every check
            takes these.

    >>> import jax.numpy as jnp
    >>> bool(check_convex(jnp.cos, 3.0)), bool(check_convex(jnp.cos, 3.0, radius=2))
    (True, False)
    """
    return _search("f(w0 x + w1 y) <= w0 f(x) + w1 f(y)", lambda f, x, y: _jensen(f, x=x, y=y), f, x0, **sampling)


def check_jensen(f: Function, x0: Tree, **sampling: Any) -> Evidence:
    """Test Jensen's inequality: look for three points at whose weighted mean f exceeds the mean of its values."""
    inequality = "f(w0 x + w1 y + w2 z) <= w0 f(x) + w1 f(y) + w2 f(z)"
    return _search(inequality, lambda f, x, y: _jensen(f, x=x, y=y, z=f.landscape.point()), f, x0, **sampling)


def check_strongly_convex(f: Function, x0: Tree, *, mu: float, **sampling: Any) -> Evidence:
    """Test that f is mu-strongly convex: look for a rise above its tangent of less than (mu / 2) |y - x|^2."""
    mu = _constants.nonnegative("mu", mu)

    def test(f: Meter, x: np.ndarray, y: np.ndarray) -> Sample:
        return Sample(mu / 2 * np.sum((y - x) ** 2) - _bregman(f, x, y), {"x": x, "y": y})

    return _search(f"({mu:g} / 2) |y - x|^2 <= f(y) - f(x) - <grad f(x), y - x>", test, f, x0, **sampling)


def check_smooth(f: Function, x0: Tree, *, L: float, **sampling: Any) -> Evidence:
    """Test that f is L-smooth: look for a place where it leaves its tangent by more than (L / 2) |y - x|^2.

    >>> check_smooth(lambda x: x**2, 0.0, L=2)
    |f(y) - f(x) - <grad f(x), y - x>| <= (2 / 2) |y - x|^2 held on 1000 samples. This is evidence, not proof.
    """
    L = _constants.nonnegative("L", L)

    def test(f: Meter, x: np.ndarray, y: np.ndarray) -> Sample:
        return Sample(abs(_bregman(f, x, y)) - L / 2 * np.sum((y - x) ** 2), {"x": x, "y": y})

    return _search(f"|f(y) - f(x) - <grad f(x), y - x>| <= ({L:g} / 2) |y - x|^2", test, f, x0, **sampling)


def check_lipschitz(f: Function, x0: Tree, *, G: float, **sampling: Any) -> Evidence:
    """Test that f is G-Lipschitz: look for a slope steeper than G."""
    G = _constants.nonnegative("G", G)

    def test(f: Meter, x: np.ndarray, y: np.ndarray) -> Sample:
        return Sample(abs(f(y)[0] - f(x)[0]) - G * float(np.linalg.norm(y - x)), {"x": x, "y": y})

    return _search(f"|f(y) - f(x)| <= {G:g} |y - x|", test, f, x0, **sampling)


def check_pl(f: Function, x0: Tree, *, mu: float, minimum: float, **sampling: Any) -> Evidence:
    """Test the Polyak-Lojasiewicz inequality: look for a gradient too small for its height above the `minimum`."""
    mu = _constants.positive("mu", mu)
    minimum = _constants.number("minimum", minimum)

    def test(f: Meter, _: np.ndarray, x: np.ndarray) -> Sample:
        value, g = f(x)
        return Sample(value - minimum - g @ g / (2 * mu), {"x": x})

    return _search(f"f(x) - f* <= |grad f(x)|^2 / (2 * {mu:g})", test, f, x0, **sampling)


def check_subgradient(f: Function, x0: Tree, g: Tree, **sampling: Any) -> Evidence:
    """Test that `g`, a pytree like `x0`, is a subgradient there: look for a point where f dips below its plane.

    >>> bool(check_subgradient(abs, 0.0, 0.5)), bool(check_subgradient(abs, 0.0, 1.5))
    (True, False)
    """
    g = floats(g, "g")
    got = jax.tree.map(np.shape, g)
    wanted = jax.tree.map(np.shape, floats(x0))
    if got != wanted:
        raise ValueError(f"g must have the shape of x0, {wanted}; got {got}")
    slope = np.concatenate([np.ravel(leaf) for leaf in jax.tree.leaves(g)]).astype(float)

    def test(f: Meter, x: np.ndarray, y: np.ndarray) -> Sample:
        centre = f.landscape.centre
        y = f.landscape.inside(centre + y - x)  # the same move, made from x0
        return Sample(f(centre)[0] + slope @ (y - centre) - f(y)[0], {"y": y})

    return _search("f(x0) + <g, y - x0> <= f(y)", test, f, x0, **sampling)


class Curvature(NamedTuple):
    """Estimates of the smoothness and the strong convexity."""

    L: float
    mu: float


def estimate_constants(
    f: Function, x0: Tree, *, radius: float = 1.0, iterations: int = 100, seed: int = 0, args: tuple[Any, ...] = ()
) -> Curvature:
    """Estimate L and mu where they are not known, from the Hessian at `x0` and seven points within `radius` of it.

    L is the largest size of an eigenvalue, and mu the least eigenvalue.
    Each point costs up to `iterations` Hessian-vector products, and the memory of as many vectors. Both estimates err
    on the unsafe side, L too small and mu too large, and neither sees a kink. A negative mu shows that f is not convex.

    >>> import jax.numpy as jnp
    >>> L, mu = estimate_constants(lambda x: x[0] ** 2 + 5 * x[1] ** 2, jnp.zeros(2))
    >>> round(L, 3), round(mu, 3)
    (10.0, 2.0)
    """
    landscape = Landscape(f, x0, radius, seed, args)
    iterations = _checks.count("iterations", iterations, least=1)
    eigenvalues = np.array([landscape.curvature(x, iterations)[0] for x in landscape.probes])
    if np.isnan(eigenvalues).all():
        raise ValueError(f"the Hessian of f is not finite at any sample within radius = {radius:g} of x0")
    return Curvature(float(np.nanmax(np.abs(eigenvalues))), float(np.nanmin(eigenvalues)))
