"""Single-unit updates, as a stencil on the hypercube of states."""
