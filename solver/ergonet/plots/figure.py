"""A figure file with one panel per result."""

import math
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..io.atomic import drafted
from ..io.results import Results
from ..runtime.communicator import ranks_of
from .analog import alpha_scan, annealing, energy, safe_steps
from .chain import covariance, likeliest, spectrum
from .landscape_graph import landscape

CREATOR = "ergonet.plots.save"  # stored in the metadata, where the commands check it
_PANEL_WIDTH, _PANEL_HEIGHT = 6.6, 5.8  # inches

# Maps a field of `Results` to its plot function, which is called as ``draw(result, ax=ax)``.
PANELS: dict[str, Callable[..., Any]] = {
    "stationary": likeliest,
    "spectrum": spectrum,
    "landscape": landscape,
    "observables": covariance,
    "cycle_free": safe_steps,
    "simulation": energy,
    "scan": alpha_scan,
    "annealing": annealing,
}


def check_format(path: str | os.PathLike[str]) -> str:
    """Return the figure format of a file name. Use it to fail before a long calculation.

    Parameters
    ----------
    path
        The output file. A suffix other than .png, .pdf or .svg raises `InputError`.
    """
    file_format = Path(path).suffix[1:].lower()
    if file_format not in ("png", "pdf", "svg"):
        raise InputError(f"cannot draw {path}: its name must end in .png, .pdf or .svg")
    return file_format


def save(path: str | os.PathLike[str], results: Results, *, comm: Any = None) -> None:
    """Draw all results in one figure, and write it atomically. Collective.

    It requires no display, and does not use pyplot.

    Parameters
    ----------
    path
        The output file, with the suffix .png, .pdf or .svg.
    results
        Each of its fields in `PANELS` that is not None becomes a panel.
    comm
        The MPI communicator. Rank 0 writes the file.
    """
    comm = ranks_of(comm)
    with comm.synchronize_errors():
        file_format = check_format(path)
        if comm.rank == 0:
            figure = _create_figure(results)
            options = {"dpi": 200, "bbox_inches": "tight", "pad_inches": 0.15}
            with drafted(path) as stream:
                figure.savefig(stream, format=file_format, metadata={"Creator": CREATOR}, **options)


def _create_figure(results: Results) -> Any:
    from matplotlib.figure import Figure

    if not isinstance(results, Results):
        raise InputError(f"expected an ergonet.Results, not {type(results).__name__}")
    fields = [name for name in PANELS if getattr(results, name, None) is not None]
    if results.network is not None and "cycle_free" in fields:
        fields.remove("cycle_free")  # for a stochastic network it is only a secondary result
    if not fields:
        raise InputError(f"there is nothing to draw: results contains none of {', '.join(PANELS)}")
    column_count = 2 if len(fields) == 4 else min(len(fields), 3)
    row_count = math.ceil(len(fields) / column_count)
    figure_size = _PANEL_WIDTH * column_count, _PANEL_HEIGHT * row_count
    figure = Figure(figsize=figure_size, layout="constrained")
    for index, name in enumerate(fields, start=1):
        PANELS[name](getattr(results, name), ax=figure.add_subplot(row_count, column_count, index))
    return figure
