"""A network of noisy binary units."""

from collections.abc import Iterable
from dataclasses import dataclass, fields
from functools import cached_property
from typing import Any

import numpy as np

from ..arrays import Floats
from ..errors import InputError
from ..notebook import HtmlReprMixin, get_public_fields
from .conditionals import ThresholdConditionals
from .labels import align_units, are_default_labels, has_labels, list_numbered_names, matches_names
from .responses.base import SIGN, Response
from .responses.parsing import parse_response
from .schedules import SCHEDULES, UpdateSchedule
from .validation import parse_choice, parse_per_unit, parse_unit_names, parse_update_probabilities
from .weights import assign_names, parse_weights, reorder_weights

TIES = ("random", "up", "keep")
CODINGS = ("pm1", "01")
MAX_SCALED_FIELD = 1e100
_PER_UNIT_PARAMETERS = ("thresholds", "beta", "alpha")


@dataclass(frozen=True, eq=False, init=False, repr=False)
class Network(HtmlReprMixin):
    """Units y = ±1 with fields u = W y − θ; a redrawn unit is +1 with probability (1 + g(βu))/2.

    Parameters
    ----------
    weights
        ``weights[i, j]`` is from unit j to unit i. An array, a SciPy sparse matrix, a pandas
        frame or a networkx graph. A frame's axes may be named source and target, in either order.
    thresholds, beta, alpha
        θ, the inverse temperature β, and the probability α that a selected unit is redrawn. Each is
        one number, one per unit, or a mapping or series by unit name.
    response
        g: a name, a `Response`, a ``scipy.stats`` noise distribution, or a pair of functions
        that return the probabilities of +1 and −1.
    update
        ``"parallel"`` selects all units in each step, and ``"sequential"`` one uniformly random
        unit.
    tie
        The outcome of a zero field under ``sign``, and in the noiseless map of any response:
        ``"random"``, ``"up"`` or ``"keep"``.
    coding
        ``"pm1"``, or ``"01"`` if the weights and thresholds refer to units that are 0 or 1.
    names
        The unit names; by default the labels of the weights, or the unit indices. A permutation of
        those labels reorders the units.
    """

    weights: Floats
    thresholds: Floats
    beta: Floats
    response: Response
    update: str
    alpha: Floats
    tie: str
    coding: str
    names: tuple[str, ...]

    def __init__(
        self,
        weights: Any,
        thresholds: Any = 0.0,
        beta: Any = 1.0,
        response: Any = "tanh",
        update: str = "parallel",
        alpha: Any = 1.0,
        *,
        tie: str = "random",
        coding: str = "pm1",
        names: Iterable[Any] | None = None,
    ) -> None:
        weights = parse_weights(weights)
        if names is not None:
            weights = assign_names(weights, names)
        matrix, unit_count = weights.dense(), weights.size
        matrix.setflags(write=False)
        names = weights.names or list_numbered_names(unit_count)
        vars(self).update(
            weights=matrix,
            thresholds=parse_per_unit(thresholds, "thresholds", unit_count, names),
            beta=parse_per_unit(
                beta,
                "beta",
                unit_count,
                names,
                is_valid=lambda values: values >= 0,
                requirement="finite and not negative (for zero noise, use the response sign)",
            ),
            response=parse_response(response),
            update=parse_choice(update, "update", tuple(SCHEDULES)),
            alpha=parse_update_probabilities(alpha, unit_count, names),
            tie=parse_choice(tie, "tie", TIES),
            coding=parse_choice(coding, "coding", CODINGS),
            names=names,
        )
        with np.errstate(over="ignore", invalid="ignore"):
            if not (self.scaled_field_bounds < MAX_SCALED_FIELD).all():
                raise InputError(
                    f"beta times the weights and thresholds exceeds {MAX_SCALED_FIELD:g}"
                )
        if self.response is SIGN and ((self.beta > 0) & (self.beta < 1 / MAX_SCALED_FIELD)).any():
            raise InputError(
                f"beta below {1 / MAX_SCALED_FIELD:g} would turn fields into ties; "
                "the response sign ignores its magnitude, so use 1"
            )

    @cached_property
    def size(self) -> int:
        """The number of units, N."""
        return len(self.names)

    @property
    def schedule(self) -> UpdateSchedule:
        """The schedule that `update` names."""
        return SCHEDULES[self.update]

    @cached_property
    def conditionals(self) -> ThresholdConditionals:
        """Each unit's conditional distribution, for ±1 units."""
        return ThresholdConditionals(
            self.spin_weights,
            self.spin_thresholds,
            self.beta,
            self.alpha,
            self.response,
            self.tie,
            self.scaled_field_bounds,
        )

    @property
    def spin_weights(self) -> Floats:
        """The weights that give ±1 units the same fields, whatever the coding."""
        return self.weights / 2 if self.coding == "01" else self.weights

    @property
    def spin_thresholds(self) -> Floats:
        """The thresholds that correspond to `spin_weights`."""
        if self.coding == "01":
            return self.thresholds - self.spin_weights.sum(axis=1)
        return self.thresholds

    @cached_property
    def scaled_field_bounds(self) -> Floats:
        """For each unit, a bound on |βu| and on every partial sum in it."""
        return self.beta * (np.abs(self.weights).sum(axis=1) + np.abs(self.thresholds))

    def replace(self, **changes: Any) -> Network:
        """Return a copy with some parameters changed, as in ``net.replace(beta=4)``.

        Parameters
        ----------
        changes
            Parameters of `Network`. Labelled values are matched to the units by name, and `names`
            alone renames the units.
        """
        parameters = self._get_parameters() | changes
        weights = parameters["weights"] = parse_weights(parameters["weights"])
        if weights.names is None:
            return Network(**parameters)
        if "names" not in changes:
            if not are_default_labels(weights.names) or matches_names(weights.names, self.names):
                parameters["weights"] = reorder_weights(weights, self.names)
            return Network(**parameters)
        names = weights.names if changes["names"] is None else changes["names"]
        names = parameters["names"] = parse_unit_names(names, weights.size)
        if matches_names(weights.names, names) and matches_names(self.names, names):
            for name in set(_PER_UNIT_PARAMETERS) - changes.keys():
                parameters[name] = dict(zip(self.names, parameters[name], strict=True))
        return Network(**parameters)

    def extract_subnetwork(self, units: Any) -> Network:
        """Return the network of some units, which must not depend on any of the others.

        Parameters
        ----------
        units
            The unit indices, or one boolean per unit.
        """
        if has_labels(units) and np.asarray(units).dtype.kind not in "iu":
            units = align_units(units, "units", self.names).astype(bool)
        per_unit = {name: getattr(self, name)[units] for name in _PER_UNIT_PARAMETERS}
        weights = self.weights[np.ix_(units, units)]
        return self.replace(weights=weights, names=np.array(self.names)[units], **per_unit)

    def fingerprint(self) -> list[Any]:
        """Return arrays and strings that are equal for equal networks.

        Stored checkpoint keys hash these values, so they and their order must not change.
        """
        # A custom response has no distinguishing name, so it is sampled.
        samples = self.response.log_up(np.array([-2.1, -0.3, 0.7])).astype(np.float32)
        parameters = self._get_parameters() | {"response": self.response.name}
        return [*parameters.values(), samples]

    def __getstate__(self) -> dict[str, Any]:
        return self._get_parameters()  # Without the cached properties, which may hold N² numbers.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for value in state.values():
            if isinstance(value, np.ndarray):  # Copied and unpickled arrays are writable.
                value.setflags(write=False)

    def _get_parameters(self) -> dict[str, Any]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def _get_display_fields(self) -> dict[str, Any]:
        values = get_public_fields(self, ["schedule", "spin_weights", "spin_thresholds"])
        return values | {"response": self.response.name}

    def __repr__(self) -> str:
        return (
            f"Network({self.size} units, beta={_format_range(self.beta)}, "
            f"response={self.response.name!r}, alpha={_format_range(self.alpha)}, "
            f"update={self.update!r}, coding={self.coding!r})"
        )


def validate_network(network: Any) -> Network:
    """Return `network`, or raise `InputError` if it is not a `Network`."""
    if not isinstance(network, Network):
        raise InputError(f"expected an ergonet.Network, not {type(network).__name__}")
    return network


def _format_range(values: Floats) -> str:
    return f"{values[0]:g}" if np.ptp(values) == 0 else f"{values.min():g}..{values.max():g}"
