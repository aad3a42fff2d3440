"""The result of `spectrum`."""

from dataclasses import dataclass

from ...arrays import Complexes, Floats
from ...notebook import HtmlReprMixin

Range = tuple[float, float]
MIN_GAP = 1e-308  # A smaller gap is reported as the range from 0 to this.


@dataclass(frozen=True, eq=False, repr=False)
class Spectrum(HtmlReprMixin):
    """The leading eigenvalues of P. An unresolved quantity is None, and has only a range.

    Attributes
    ----------
    eigenvalues
        In order of decreasing modulus, starting with 1, with multiplicities. The list ends before
        the first eigenvalue that could not be resolved to 1e-6.
    errors
        An estimate of the absolute error of each eigenvalue.
    gap_range, real_gap_range, lowest_range
        Lower and upper bounds on `gap`, `real_gap` and `lowest`, resolved or not.
    method, solver
        The method, as `plan` reports it, and the library that computed the eigenvalues:
        ``"slepc"``, ``"scipy"``, ``"lapack"``, or ``"none"`` for a closed form.
    steps
        The number of matrix-vector products in iterative solves.
    lumped
        False in every computed result. True in a result loaded from a file of version 0.2.0 that
        describes only the chain of counts of exchangeable units; the network's gaps and `lowest`
        may then be lower.
    """

    eigenvalues: Complexes
    errors: Floats
    gap_range: Range
    real_gap_range: Range
    lowest_range: Range
    method: str
    solver: str
    steps: int = 0
    lumped: bool = False

    @property
    def gap(self) -> float | None:
        """1 − |λ2| to six digits: 0 if the chain is periodic or not ergodic; None if unresolved."""
        return _resolve_range(self.gap_range, 1e-6 * self.gap_range[0])

    @property
    def relaxation_time(self) -> float | None:
        """1/gap, in steps; None if the gap is unresolved."""
        if self.gap is None:
            return None
        return 1 / self.gap if self.gap else float("inf")

    @property
    def gap_bound(self) -> float:
        """An upper bound on the gap."""
        return self.gap_range[1]

    @property
    def real_gap(self) -> float | None:
        """1 − the second largest real part of an eigenvalue, to six digits; None if unresolved."""
        return _resolve_range(self.real_gap_range, 1e-6 * self.real_gap_range[0])

    @property
    def lowest(self) -> float | None:
        """The lowest real eigenvalue to within 1e-6, or None. Near −1 it shows a near-2-cycle."""
        return _resolve_range(self.lowest_range, 2e-6)

    def __repr__(self) -> str:
        low, high = self.gap_range
        gap = f"gap in [{low:.3g}, {high:.3g}]" if self.gap is None else f"gap={self.gap:.6g}"
        label = "of the lumped chain, " if self.lumped else ""
        return (
            f"Spectrum({self.eigenvalues.size} eigenvalues, {gap}, {label}solver={self.solver!r})"
        )


def _resolve_range(bounds: Range, max_width: float) -> float | None:
    low, high = bounds
    return (low + high) / 2 if high - low <= max_width else None
