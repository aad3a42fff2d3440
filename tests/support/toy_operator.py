"""A minimal operator: P as a dense matrix, on one rank."""

from functools import partial

import numpy as np

from ergonet.model.transitions import build_log_transition_matrix
from ergonet.operators.base import OperatorPlan, PartitionedResult
from ergonet.operators.lumping import Orbits
from ergonet.operators.state_spaces import UnitSpace
from ergonet.operators.unit_operator import UnitOperator


def plan_operator(network, comm, is_stationary_only, fixed_states=None):
    state_count = 2**network.size
    orbits = Orbits(network.size)
    build = partial(ToyOperator, network, comm, orbits)
    memory, seconds = 16 * state_count**2, 1e-9 * state_count**2
    return OperatorPlan("toy", state_count, memory, seconds, build, UnitSpace(network, orbits))


class ToyOperator(UnitOperator):
    def __init__(self, network, comm, orbits):
        super().__init__(network, comm, orbits, flops_per_state=0)
        self.log_matrix = build_log_transition_matrix(network)
        self.matrix = np.exp(self.log_matrix)
        self.min_log_probability = self.log_matrix.min()

    def rmatvec(self, vector):
        return vector @ self.matrix

    def matvec(self, vector):
        return self.matrix @ vector

    def split_dominant(self):
        return None

    def prepare_partitioned_product(self, partition, arithmetic, **options):
        add, multiply = arithmetic.add, arithmetic.multiply
        matrix = arithmetic.encode_logs(self.log_matrix)
        masks = partition.labels == np.arange(partition.count)[:, None]

        def compute_product(vector):
            terms = multiply(vector[:, None], matrix)
            blocks = np.array([add.reduce(terms[mask]) for mask in masks])
            coarse_matrix = np.transpose([add.reduce(blocks[:, mask], axis=1) for mask in masks])
            return PartitionedResult(
                coarse_matrix, lambda weights: add.reduce(multiply(weights[:, None], blocks))
            )

        return compute_product
