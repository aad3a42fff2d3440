# What PyPI has only as source, or without MPI. pip adds the rest from pyproject.toml.
channels: [conda-forge]
dependencies:
  - python 3.14.*
  - petsc 3.26.* real_*
  - petsc4py
  - slepc4py
  - mpi4py
  - openmpi
  # SciPy's wheel bundles a second BLAS, whose threads would compete with those of NumPy's.
  - scipy
  - pip
