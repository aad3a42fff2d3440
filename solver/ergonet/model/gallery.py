"""Standard networks, for examples and tests."""

import math
from numbers import Real
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import InputError
from .network import Network
from .patterns import compute_hebb_weights
from .validation import parse_integer
from .weights import check_dense_size

__all__ = [
    "asymmetric_glass",
    "diluted",
    "glass",
    "hebbian",
    "random_patterns",
    "ring",
    "torus",
    "yeast",
]


def random_patterns(n: int, patterns: int = 3, *, seed: int = 0) -> Floats:
    """Return the ±1 patterns, one per row, that `hebbian` stores for the same arguments.

    Parameters
    ----------
    n, patterns, seed
        As for `hebbian`.
    """
    shape = parse_integer(patterns, "patterns", 1), _parse_unit_count(n)
    return _create_rng(seed).choice(np.array([-1.0, 1.0]), size=shape)


def hebbian(
    n: int,
    patterns: int = 3,
    *,
    asymmetry: float = 0.0,
    diagonal: bool = True,
    seed: int = 0,
    **parameters: Any,
) -> Network:
    """Return a network that stores random patterns by the Hebb rule.

    Parameters
    ----------
    n, seed, parameters
        As for `glass`.
    patterns
        The number of patterns.
    asymmetry
        The multiple of the weights of `asymmetric_glass` that is added.
    diagonal
        Whether units keep their self-coupling.
    """
    weights = compute_hebb_weights(random_patterns(n, patterns, seed=seed), diagonal=diagonal)
    return Network(weights + asymmetry * _sample_gaussian_weights(n, seed), **parameters)


def glass(n: int, *, symmetry: float = 1.0, seed: int = 0, **parameters: Any) -> Network:
    """Return a spin glass: Gaussian weights of variance 1/n, with a zero diagonal.

    Parameters
    ----------
    n
        The number of units.
    symmetry
        The correlation of W_ij with W_ji: 1 in the Sherrington-Kirkpatrick glass, 0 for independent
        weights and −1 for antisymmetric ones. For a fixed seed, W is continuous in it.
    seed
        The seed of the random generator.
    parameters
        Passed to `Network`.
    """
    if not isinstance(symmetry, Real) or not -1 <= symmetry <= 1:
        raise InputError(f"symmetry must be a number from -1 to 1, not {symmetry!r}")
    independent = _sample_gaussian_weights(n, seed)
    upper, lower = np.triu(independent), np.tril(independent)
    return Network(upper + symmetry * upper.T + math.sqrt(1 - symmetry**2) * lower, **parameters)


def asymmetric_glass(n: int, *, seed: int = 0, **parameters: Any) -> Network:
    """Return the `glass` whose weights are all independent.

    Parameters
    ----------
    n, seed, parameters
        As for `glass`.
    """
    return glass(n, symmetry=0, seed=seed, **parameters)


def diluted(n: int, inputs: int = 3, *, seed: int = 0, **parameters: Any) -> Network:
    """Return a sparse random network with Gaussian weights of variance 1/`inputs`.

    Parameters
    ----------
    n, seed, parameters
        As for `glass`.
    inputs
        The number of other units on which each unit depends.
    """
    if parse_integer(inputs, "inputs", 1) >= _parse_unit_count(n):
        raise InputError(f"inputs must be at most n − 1 = {n - 1}, not {inputs}")
    sort_keys = _create_rng(seed).random((n, n)) + np.eye(n)
    is_input = sort_keys.argsort(axis=1).argsort(axis=1) < inputs
    return Network(is_input * _sample_gaussian_weights(n, seed) * np.sqrt(n / inputs), **parameters)


def ring(n: int, coupling: float = 1.0, *, directed: bool = False, **parameters: Any) -> Network:
    """Return a ring with nearest-neighbour couplings.

    Parameters
    ----------
    n
        The number of units.
    coupling
        The weight of each edge.
    directed
        Whether each unit depends only on its predecessor, rather than on both neighbours.
    parameters
        Passed to `Network`.
    """
    forward = _build_cyclic_shift(_parse_unit_count(n))
    return Network(coupling * (forward if directed else forward + forward.T), **parameters)


def torus(
    rows: int, columns: int | None = None, coupling: float = 1.0, **parameters: Any
) -> Network:
    """Return the periodic square lattice, with the units in row-major order.

    Parameters
    ----------
    rows, columns
        The dimensions. By default `columns` equals `rows`.
    coupling
        The weight of each edge.
    parameters
        Passed to `Network`.
    """
    rows = parse_integer(rows, "rows", 2)
    columns = rows if columns is None else parse_integer(columns, "columns", 2)
    _parse_unit_count(rows * columns)
    forward = np.kron(_build_cyclic_shift(rows), np.eye(columns)) + np.kron(
        np.eye(rows), _build_cyclic_shift(columns)
    )
    return Network(coupling * (forward + forward.T), **parameters)


# For each protein, those that activate it and those that inhibit it (itself, if it decays).
_YEAST = {
    "Cln3": ("", "Cln3"),
    "MBF": ("Cln3", "Clb1_2"),
    "SBF": ("Cln3", "Clb1_2"),
    "Cln1_2": ("SBF", "Cln1_2"),
    "Cdh1": ("Cdc20_Cdc14", "Cln1_2 Clb5_6 Clb1_2"),
    "Swi5": ("Cdc20_Cdc14 Mcm1_SFF", "Clb1_2 Swi5"),
    "Cdc20_Cdc14": ("Clb1_2 Mcm1_SFF", "Cdc20_Cdc14"),
    "Clb5_6": ("MBF", "Cdc20_Cdc14 Sic1"),
    "Sic1": ("Cdc20_Cdc14 Swi5", "Cln1_2 Clb5_6 Clb1_2"),
    "Clb1_2": ("Clb5_6 Mcm1_SFF", "Cdh1 Cdc20_Cdc14 Sic1"),
    "Mcm1_SFF": ("Clb5_6 Clb1_2", "Mcm1_SFF"),
}


def yeast(*, persistence: float = 0.0, **parameters: Any) -> Network:
    """Return the budding-yeast cell cycle: 11 proteins, coded 0/1, unchanged at a tie.

    The wiring is from F. Li, T. Long, Y. Lu, Q. Ouyang and C. Tang (2004), *The yeast cell-cycle
    network is robustly designed*, as distributed with the Neet library.

    Parameters
    ----------
    persistence
        A field of this magnitude towards each unit's current value, since under a noisy response a
        zero field gives a random value. Below 1 it does not change the noiseless map.
    parameters
        Passed to `Network`.
    """
    names = list(_YEAST)
    weights = 2 * persistence * np.eye(len(names))
    for target, inputs in enumerate(_YEAST.values()):
        for sign, sources in zip((1, -1), inputs, strict=True):
            weights[target, [names.index(source) for source in sources.split()]] += sign
    defaults: dict[str, Any] = {"thresholds": persistence, "coding": "01", "tie": "keep"}
    return Network(weights, names=names, **(defaults | parameters))


def _parse_unit_count(n: int) -> int:
    check_dense_size(parse_integer(n, "n", 1))
    return n


def _create_rng(seed: int, stream: int = 0) -> np.random.Generator:
    return np.random.default_rng([parse_integer(seed, "seed", 0), stream])


def _sample_gaussian_weights(n: int, seed: int) -> Floats:
    weights = _create_rng(seed, stream=1).standard_normal((_parse_unit_count(n), n)) / np.sqrt(n)
    np.fill_diagonal(weights, 0)
    return weights


def _build_cyclic_shift(n: int) -> Floats:
    return np.roll(np.eye(n), 1, axis=0)
