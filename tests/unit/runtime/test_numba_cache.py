"""numba kernels: their cache follows the sources, and their return types survive Ctrl-C."""

import ast
import shutil
import sys
from importlib import import_module
from importlib.util import resolve_name
from typing import get_args, get_origin, get_type_hints

import pytest
from numba.core.dispatcher import Dispatcher

from ergonet.runtime import numba_cache

KERNEL_MODULE = """import numba
from ..probe_callee import get_value
@numba.njit(cache=True)
def call_callee():
    return get_value()
"""
CALLEE_MODULE = """import numba
from .probe_constant import VALUE
@numba.njit(cache=True)
def get_value():
    return VALUE
"""
USER_SCRIPT = """{first_import}
import ergonet, numba
from ergonet.linalg.probe_kernel import call_callee
@numba.njit(cache=True)
def user_kernel():
    return 0
value = call_callee() + user_kernel()
print(value, len(call_callee.stats.cache_hits), len(user_kernel.stats.cache_hits))
"""


@pytest.mark.parametrize("first_import", ["", "import numba"])
def test_a_changed_callee_invalidates_only_the_kernels_that_import_it(
    launch, tmp_path, first_import
):
    def run_script():
        process = launch(sys.executable, "-B", "script.py", NUMBA_CACHE_DIR="")
        assert process.returncode == 0, process.stderr
        return tuple(map(int, process.stdout.split()))

    package = tmp_path / "ergonet"
    shutil.copytree(numba_cache.PACKAGE_DIRECTORY, package, ignore=shutil.ignore_patterns("__py*"))
    (package / "linalg/probe_kernel.py").write_text(KERNEL_MODULE)
    (package / "probe_callee.py").write_text(CALLEE_MODULE)
    (package / "probe_constant.py").write_text("VALUE = 1")
    (tmp_path / "script.py").write_text(USER_SCRIPT.format(first_import=first_import))
    assert run_script() == (1, 0, 0)
    (package / "probe_constant.py").write_text("VALUE = 2")
    assert run_script() == (2, 0, 1)
    (package / "plots/figure.py").write_text("")
    assert run_script() == (2, 1, 1)
    assert len(list(package.glob("linalg/__pycache__/probe_kernel.*"))) == 2  # index and data


def test_the_import_scan_finds_every_import_that_the_parser_does():
    for module, source in numba_cache.SOURCES.items():
        expected = set()
        for node in ast.walk(ast.parse(source)):
            if isinstance(node, ast.Import):
                expected |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                name = "." * node.level + (node.module or "")
                parent = resolve_name(name, module.rpartition(".")[0])
                expected |= {parent, *(f"{parent}.{alias.name}" for alias in node.names)}
        expected |= {f"{name}.__init__" for name in expected}
        assert numba_cache.find_imported_modules(module) >= expected & numba_cache.SOURCES.keys(), (
            module
        )


def list_kernels():
    """Yield each kernel with its module's name and its syntax tree."""
    for module, source in numba_cache.SOURCES.items():
        for node in ast.parse(source).body:
            if isinstance(node, ast.FunctionDef) and node.decorator_list:
                function = getattr(import_module(module), node.name)
                if isinstance(function, Dispatcher):
                    yield module, node, function


def returns_container_of_arrays(definition, kernel):
    annotation = get_type_hints(kernel.py_func)["return"]
    if get_origin(annotation) in (tuple, list):
        return not set(get_args(annotation)) <= {int, float, bool, complex}
    if isinstance(annotation, type) and issubclass(annotation, tuple):
        return True
    returned = [node.value for node in ast.walk(definition) if isinstance(node, ast.Return)]
    return any(isinstance(value, ast.Tuple) for value in returned)


def list_names_used_by_python(node, kernel_names):
    """Yield the names that are read outside kernels, except to get a kernel's `py_func`."""
    if isinstance(node, ast.FunctionDef) and node.name in kernel_names:
        return
    if isinstance(node, ast.Attribute):
        if node.attr == "py_func":
            return
        if isinstance(node.value, ast.Name) and node.value.id != "self":
            yield node.attr
    elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Load):
        yield node.id
    for child in ast.iter_child_nodes(node):
        yield from list_names_used_by_python(child, kernel_names)


def test_python_calls_no_kernel_that_returns_a_tuple_with_arrays():
    """numba does not check for a pending KeyboardInterrupt while it boxes the tuple's items."""
    kernels = list(list_kernels())
    unsafe_kernels = [
        (module, definition.name)
        for module, definition, kernel in kernels
        if returns_container_of_arrays(definition, kernel)
    ]
    assert len(kernels) > 100 and unsafe_kernels
    for caller, source in numba_cache.SOURCES.items():
        visible_modules = {caller} | numba_cache.find_imported_modules(caller)
        unsafe_names = {name for module, name in unsafe_kernels if module in visible_modules}
        kernel_names = {definition.name for module, definition, _ in kernels if module == caller}
        used_names = set(list_names_used_by_python(ast.parse(source), kernel_names))
        assert not unsafe_names & used_names, caller
