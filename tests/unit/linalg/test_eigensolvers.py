"""The choice of eigensolver library."""

from types import SimpleNamespace

import numpy as np
import pytest

import ergonet as en
from ergonet.linalg import eigensolvers


@pytest.mark.parametrize(
    "macros", [["PETSC_USE_REAL_DOUBLE", "PETSC_USE_COMPLEX"], ["PETSC_USE_REAL_SINGLE"]]
)
def test_a_petsc_with_other_scalars_is_bypassed_or_reported(tmp_path, monkeypatch, macros):
    (tmp_path / "include").mkdir()
    (tmp_path / "include/petscconf.h").write_text("".join(f"#define {m} 1\n" for m in macros))
    monkeypatch.setattr("petsc4py.get_config", lambda: {"PETSC_DIR": tmp_path, "PETSC_ARCH": ""})
    monkeypatch.setattr(
        eigensolvers, "_has_real_double_scalars", eigensolvers._has_real_double_scalars.__wrapped__
    )
    ring = np.roll(np.eye(300), 1, axis=0)
    check = en.cycle_free(ring + ring.T, 0.25)
    assert (check.solver, check.lowest_eigenvalue) == ("scipy", pytest.approx(2))
    with pytest.raises(en.LaunchError, match="2 ranks requires a PETSc with real double"):
        eigensolvers.get_solver_name(SimpleNamespace(size=2, device="cpu"))
