"""The result types of the analyses, which ``ergonet memories`` also stores."""

from dataclasses import dataclass

from ..arrays import Floats, Integers
from ..model.self_transitions import HeldStates
from ..notebook import HtmlReprMixin
from ..solvers.recurrence import Attractor
from ..solvers.stationary.result import Law


@dataclass(frozen=True, eq=False)
class Memories(HtmlReprMixin):
    """The memory properties of a network. An attribute that was not computed is None.

    Attributes
    ----------
    probability
        The self-transition probability at which `least_beta` and `sufficient_beta` are computed.
    ergodic, reversible, condition_six
        From `is_ergodic`, `is_reversible` and `meets_condition_six`.
    stored
        The self-transition probabilities of the patterns, from `holding`.
    least_beta, sufficient_beta
        For each pattern, from `memory_beta` and `sufficient_beta`.
    held
        From `almost_absorbing_states`.
    attractors, attractor_count
        The attractors with the largest basins, and the total number of attractors.
    flips, retrieval
        From `retrieval`, with a row for each pattern and a column for each number of `flips`.
    """

    probability: float
    ergodic: bool | None = None
    reversible: bool | None = None
    condition_six: bool | None = None
    stored: HeldStates | None = None
    least_beta: Floats | None = None
    sufficient_beta: Floats | None = None
    held: HeldStates | None = None
    attractors: tuple[Attractor, ...] | None = None
    attractor_count: int | None = None
    flips: Integers | None = None
    retrieval: Floats | None = None


@dataclass(frozen=True, eq=False)
class Ending(HtmlReprMixin):
    """A recurrent class.

    Attributes
    ----------
    law, period, size
        Its stationary distribution, its period and its number of states.
    chance
        The probability of absorption into it, if an initial distribution was specified.
    """

    law: Law
    period: int
    size: int
    chance: float | None = None


@dataclass(frozen=True, eq=False)
class Recurrence(HtmlReprMixin):
    """The recurrent classes of a chain.

    Attributes
    ----------
    count
        The total number of classes.
    classes
        A subset of the classes; the most probable ones if an initial distribution was specified.
    """

    count: int
    classes: tuple[Ending, ...]


@dataclass(frozen=True, eq=False)
class Journey(HtmlReprMixin):
    """First-passage and transient results for one initial distribution.

    Attributes
    ----------
    start, target, avoid
        The sets of states, in the syntax of the command line.
    log_passage_time, log_committor
        The logarithms from `passage_time` and `committor`.
    later
        The transient distribution, from `evolve`.
    """

    start: str
    target: str | None = None
    avoid: str | None = None
    log_passage_time: float | None = None
    log_committor: float | None = None
    later: Law | None = None


@dataclass(frozen=True, eq=False)
class MetastableSet:
    """A metastable set. The chain is assigned to the set whose core it visited last.

    The core consists of the attractor through `state`, and the states within Hamming distance
    `radius` of it that are nearer to it than to the attractor of any other set.

    Attributes
    ----------
    name
        Derived from the nearest stored pattern; without patterns, the same as `state`.
    state, period
        One state of the noiseless attractor, as text, and the attractor's period.
    weight
        The long-run fraction of time that the chain spends in the set.
    lifetime
        The mean residence time, in steps. Infinite if there is no other set, or above 1e308.
    radius
        The mean-field estimate of the mean Hamming distance from the attractor.
    """

    name: str
    state: str
    period: int
    weight: float
    lifetime: float
    radius: int = 0


@dataclass(frozen=True, eq=False)
class Landscape(HtmlReprMixin):
    """Metastable sets, and the transition rates between them.

    Attributes
    ----------
    sets
        The sets, in decreasing order of weight.
    rates
        ``rates[i, j]`` is the number of transitions from set i to set j per step spent in set i.
    error
        An estimate of the largest relative error of any weight, lifetime or rate.
    omitted
        The number of attractors without a set, if known. Time spent near them is attributed to
        the set that was visited last.
    method, solver, steps
        The method, the solver and the number of matrix-vector products that were used.
    core_mass
        The total stationary probability of the cores; None if ``states=`` defined the sets.
    """

    sets: tuple[MetastableSet, ...]
    rates: Floats
    error: float
    omitted: int | None
    method: str
    solver: str
    steps: int = 0
    core_mass: float | None = None
