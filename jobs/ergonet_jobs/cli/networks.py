"""The option groups that specify a network, and their readers."""

from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import typer

import ergonet as en

from ..tasks.analog import AnalogOptions, convert_to_analog, find_nondefault_option
from ..tasks.task import drop_none
from .options import (
    format_flag,
    make_option,
    make_per_unit_option,
    parse_per_unit_options,
    read_value_files,
)

WEIGHTS_HELP = (
    "A weight matrix (row i, column j: from unit j to unit i) or an edge list, "
    "as text, .xlsx, .npy, .npz, .mtx, .mat, HDF5 or PETSc binary; or a results file, whose "
    "stored network provides the defaults of the network options."
)
WeightsArgument = Annotated[Path, typer.Argument(help=WEIGHTS_HELP)]
NoDiagonalOption = Annotated[
    bool, make_option("File", "Omit the self-couplings of Hebbian weights.", "--no-diagonal")
]


@dataclass(frozen=True)
class FormatOptions:
    """The format of a weights file."""

    layout: Annotated[
        str, make_option("File", "Layout of a text file: auto, matrix, edges or gset.")
    ] = "auto"
    variable: Annotated[
        str | None, make_option("File", "Name of the array in .npz, .mat or HDF5, or of the sheet.")
    ] = None
    undirected: Annotated[
        bool, make_option("File", "Apply each weight in both directions.", "--undirected")
    ] = False
    case_sensitive: Annotated[
        bool,
        make_option("File", "Distinguish unit names that differ only in case.", "--case-sensitive"),
    ] = False

    def check_unused(self) -> None:
        """Raise `InputError` if any option is set, for a network that is built from patterns."""
        if name := find_nondefault_option(self, vars(self)):
            raise en.InputError(f"{format_flag(name)} is for a file of weights")


@dataclass(frozen=True)
class AnalogFormatOptions(FormatOptions):
    """The format of an analog network's weights file."""

    edge_type: Annotated[
        str | None, make_option("File", "Read only the edges with this value in the column type.")
    ] = None


@dataclass(frozen=True)
class NetworkOptions:
    """The parameters of a stochastic network. None selects the stored value or the default."""

    beta: Annotated[str | None, make_per_unit_option("Inverse temperature β, by default 1")] = None
    thresholds: Annotated[
        str | None,
        make_per_unit_option("Threshold θ, subtracted from each local field, by default 0"),
    ] = None
    alpha: Annotated[str | None, make_per_unit_option("Update probability α, by default 1")] = None
    response: Annotated[
        str | None,
        make_option(
            "Network",
            "Response function: tanh (default), logistic, laplace, gaussian, arctan, linear, sign, "
            "plateau, plateau:0.2, or a noise distribution such as scipy:t:3.",
        ),
    ] = None
    update: Annotated[
        str | None,
        make_option(
            "Network",
            "Update schedule: parallel (synchronous; default), or sequential (asynchronous: one "
            "random unit per step).",
        ),
    ] = None
    tie: Annotated[
        str | None,
        make_option("Network", "Noiseless update at zero field: random (default), up or keep."),
    ] = None
    coding: Annotated[
        str | None, make_option("Network", "State coding: pm1 (default) for ±1, or 01 for 0/1.")
    ] = None

    def parse_per_unit_values(self) -> dict[str, Any]:
        """Return the numbers or the path of each per-unit option that is set. Collective."""
        return parse_per_unit_options(beta=self.beta, thresholds=self.thresholds, alpha=self.alpha)

    def read_network(
        self, weights_path: Path, file_format: FormatOptions, patterns_path: Path | None
    ) -> tuple[en.Network, Any]:
        """Return the network, and the patterns in the order of its units or None. Collective."""
        kwargs = vars(file_format) | drop_none(vars(self)) | self.parse_per_unit_values()
        with en.ranks_of().synchronize_errors():
            network = en.read_network(weights_path, **kwargs)
            patterns = en.read_patterns(patterns_path, network.names) if patterns_path else None
            return network, patterns

    def build_hebbian_network(self, patterns_path: Path, diagonal: bool) -> tuple[en.Network, Any]:
        """Return the Hebbian network of the patterns in a file, and those patterns. Collective."""
        kwargs = drop_none(vars(self)) | read_value_files(self.parse_per_unit_values())
        with en.ranks_of().synchronize_errors():
            weights = en.read_hebb(patterns_path)
            patterns = weights.matrix.patterns
            return en.hebbian(patterns, diagonal=diagonal, names=weights.names, **kwargs), patterns


@dataclass(frozen=True)
class AnalogNetworkOptions:
    """The parameters of an analog network. None selects the stored value or the default."""

    gain: Annotated[
        str | None, make_per_unit_option("Gain, the maximum slope of the activation, by default 1")
    ] = None
    alpha: Annotated[str | None, make_per_unit_option("Step size α in (0, 1], by default 1")] = None
    bias: Annotated[
        str | None, make_per_unit_option("Bias, added to each local field, by default 0")
    ] = None
    activation: Annotated[
        str | None,
        make_option(
            "Network",
            "Activation function: tanh (default), sigmoid (0 to 1), arctan, laplace, gaussian, "
            "scipy:t:3, ...",
        ),
    ] = None
    symmetrize: Annotated[
        bool, make_option("File", "Replace W by the mean of W and its transpose.", "--symmetrize")
    ] = AnalogOptions.symmetrize
    patterns: Annotated[
        bool, make_option("File", "Build Hebbian weights from the file's rows.", "--patterns")
    ] = False
    no_diagonal: NoDiagonalOption = False
    seed: Annotated[int, make_option("Solver", "Seed of the random initial states.", min=0)] = (
        AnalogOptions.start_seed
    )

    def parse_solver_kwargs(self) -> dict[str, Any]:
        """Return the solver's keyword arguments; per-unit values may still be paths. Collective."""
        values = parse_per_unit_options(gain=self.gain, alpha=self.alpha, bias=self.bias)
        options = {"activation": self.activation, "symmetrize": self.symmetrize, "seed": self.seed}
        return values | drop_none(options)

    def read_network(
        self,
        path: Path,
        file_format: AnalogFormatOptions,
        kwargs: dict[str, Any],
        option_names: Collection[str],
        *,
        is_distributed: bool,
    ) -> tuple[en.Weights, dict[str, Any]]:
        """Return the weights, and `kwargs` with each path replaced by its values. Collective.

        A results file supplies those of `option_names` that are not in `kwargs`. With
        `is_distributed`, each rank reads only its local rows, if the file format allows that.
        """
        kwargs = read_value_files(kwargs)
        weights = self._read_weights(path, file_format, is_distributed)
        with en.ranks_of().synchronize_errors():
            if network := en.read_stored_network(path, variable=file_format.variable):
                return convert_to_analog(network.replace(weights=weights), kwargs, option_names)
        return weights, kwargs

    def _read_weights(
        self, path: Path, file_format: AnalogFormatOptions, is_distributed: bool
    ) -> en.Weights:
        world = en.ranks_of()
        with world.synchronize_errors():
            if self.patterns:
                file_format.check_unused()
                return en.read_hebb(path, diagonal=not self.no_diagonal)
            if self.no_diagonal:
                raise en.InputError("--no-diagonal needs --patterns")
            comm = world.comm if is_distributed else None
            return en.read_weights(path, **vars(file_format), comm=comm)
