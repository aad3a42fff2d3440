"""Keywords of small networks for which common stationary solvers fail."""

import numpy as np

_THRESHOLDS = [-0.02, 0.04, -0.1, -0.04, -0.07, -0.08, -0.06, -0.03]


def _build_latch_options():
    """Three unbiased random units gate a delay line that occasionally resets a bistable unit."""
    weights = np.zeros((8, 8))
    weights[3:7, :3] = -1
    weights[[4, 5, 6], [3, 4, 5]] = 1
    weights[7, 5:] = -1, 1.5, 1
    return {"weights": weights, "thresholds": [0, 0, 0, 2, 3, 3, 3, -0.5], "beta": 10}


CASES = {
    # Some states lie in the basin of an attractor that they almost never reach.
    "long_tie_path": {
        "weights": [
            [0, 2, 7, 0, 0, -5, 1, 2],
            [0, 0, 0, 0, 0, -6, 6, 9],
            [4, 0, 1, -4, 5, 7, 7, 0],
            [-4, -4, 0, -6, -2, 0, -2, 0],
            [-5, -2, 0, 7, 2, 0, -5, -2],
            [-11, -4, 0, -6, 6, 8, -3, 2],
            [0, 0, -3, -9, -15, -3, 15, 3],
            [0, 2, 0, 0, 0, -4, 0, 0],
        ],
        "thresholds": [1, 3, -3, 0, 2, 8, -12, 2],
        "beta": 6,
    },
    "mean_field_hidden_set": {
        "weights": [[-2, 2, 1, -1], [0, 1, -2, 2], [-2, -2, -1, -1], [2, 0, -1, -2]],
        "thresholds": [1, 0, 0, 0],
        "beta": 20,
    },
    # In these two, the flip probabilities that determine the distribution underflow a double.
    "underflow_wrong_tanh": {"weights": [[3, 0], [-0.1, 6.3]], "thresholds": [0.1, 0], "beta": 60},
    "underflow_reducible": {"weights": [[2, 0], [0, 0]], "beta": 20, "response": "gaussian"},
    "noise_gated_latch": _build_latch_options(),
    "ties_stall": {
        "weights": [[0, 1, 2], [1, 1, 2], [2, 2, 0]],
        "thresholds": [-1, 0, 0],
        "beta": 10,
    },
    "arctan_slow": {
        "weights": [[-1, 0, -2], [0, 2, 2], [-2, 2, 0]],
        "beta": 6.4,
        "response": "arctan",
    },
    "lazy_alpha": {
        "weights": [[1, 0.5], [0.5, 0.2]],
        "thresholds": [0.1, 0],
        "beta": 3,
        "alpha": 0.01,
    },
    "shift_register": {
        "weights": np.roll(np.eye(4), 1, axis=0),
        "thresholds": [0.1, 0, 0, 0],
        "beta": 6,
    },
    "one8_beta8": {"weights": (1 - np.eye(8)) / 8, "thresholds": _THRESHOLDS, "beta": 8},
    "hebb8_beta12": {
        "weights": np.kron(np.eye(2), 1 - np.eye(4)) / 4,
        "thresholds": _THRESHOLDS,
        "beta": 12,
    },
    "asym8_beta1": {
        "weights": np.array(
            [
                [0, 1, 44, 17, 3, -3, 16, -22],
                [22, 0, 37, 13, -2, -9, 0, 6],
                [13, 37, 0, 30, 10, -7, -1, -10],
                [22, 31, 18, 0, -7, -9, -7, 0],
                [-12, 2, 18, 8, 0, 16, 17, 43],
                [1, -7, 2, 22, 26, 0, 28, 21],
                [-12, -4, -2, 6, 34, 35, 0, 34],
                [-8, 13, 5, -3, 30, 24, 37, 0],
            ]
        )
        / 100,
        "thresholds": _THRESHOLDS,
        "beta": 1,
    },
    # A matrix-vector product in the eigensolver has a norm near 1e-300.
    "vanishing_product": {
        "weights": [[0, 0.5, -0.5, 0], [0.5, 0, -0.5, 0], [-0.5, -0.5, 0, 0], [0, 0, 0, 0]],
        "thresholds": [-1, 0, -1, 0],
        "beta": 30,
        "response": "linear",
        "coding": "01",
    },
}

SEQUENTIAL_START = {
    "weights": [[0, -0.1], [-0.1, 0]],
    "thresholds": [0, -0.1],
    "beta": 10,
    "update": "sequential",
}

# The minimum stationary probability, from an independent extended-precision computation.
MIN_PROBABILITIES = {
    "long_tie_path": 1.7226429386154e-121,
    "mean_field_hidden_set": 1.42085426598381e-19,
    "underflow_wrong_tanh": 2.85032816515906e-21,
    "underflow_reducible": 0.25,
    "noise_gated_latch": 4.32165039996623e-23,
    "ties_stall": 3.0670592294888e-52,
    "arctan_slow": 0.00531670813687764,
    "lazy_alpha": 0.00390523112810571,
    "shift_register": 0.0138596986843728,
    "one8_beta8": 1.02341877237222e-23,
    "hebb8_beta12": 2.56999382366293e-25,
    "asym8_beta1": 0.00134609898258562,
}
