"""Plots of results. matplotlib is imported only when something is drawn.

Each plot function takes ``ax=``, creates a pyplot figure if that is None, and returns the axes.
"""

from .analog import alpha_scan, annealing, energy, safe_steps
from .chain import covariance, likeliest, spectrum
from .figure import CREATOR, PANELS, check_format, save
from .landscape_graph import landscape

__all__ = [
    "CREATOR",
    "PANELS",
    "alpha_scan",
    "annealing",
    "check_format",
    "covariance",
    "energy",
    "landscape",
    "likeliest",
    "safe_steps",
    "save",
    "spectrum",
]
