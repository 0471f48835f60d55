import multiprocessing
import os
import textwrap
from pathlib import Path

import numpy as np
import pytest

from caffe_facade.backends.cpu.kernels.primitives import LANES, REGISTERS
from caffe_facade.errors import UsageError
from tests.backends.vector_units import UNITS
from tests.support import (
    ROOT,
    inputs,
    layer,
    lenet_files,
    lenet_solver,
    run_python,
    weights_of,
    write,
)


def run_a_relu():
    definition = write(inputs(x=(3,)) + layer("ReLU"))
    net = f"caffe_facade.Net('{definition}', caffe_facade.TEST)"
    script = f"import sys, caffe_facade; print({net}.forward(x=[-1, 0, 2])['y']); "
    result = run_python("-c", script + "print('numba.np.polynomial' in sys.modules)")
    values, has_set_up_numba = result.stdout.splitlines()
    assert values == "[0. 0. 2.]"
    assert "Compiling" in result.stderr or has_set_up_numba == "False"
    return result.stderr


def trained(steps=5):
    solver = lenet_solver(batch=48)
    solver.step(steps)
    return weights_of(solver.net)


@pytest.mark.parametrize("threads", [2, 3, 9])
def test_the_number_of_threads_does_not_change_one_bit(monkeypatch, threads):
    monkeypatch.setenv("CAFFE_FACADE_THREADS", "1")
    alone = trained()
    monkeypatch.setenv("CAFFE_FACADE_THREADS", str(threads))
    for ours, expected in zip(trained(), alone, strict=True):
        np.testing.assert_array_equal(ours, expected)


def test_a_bad_number_of_threads_is_refused(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_THREADS", "many")
    with pytest.raises(UsageError, match="CAFFE_FACADE_THREADS is 'many'"):
        trained()


def train_the_inherited_solver(steps):
    inherited.step(steps)
    return weights_of(inherited.net)


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_net_that_has_run_goes_on_in_a_forked_pool():
    global inherited
    inherited = lenet_solver()
    inherited.step(3)
    with multiprocessing.get_context("fork").Pool(2, maxtasksperchild=1) as pool:
        children = pool.map_async(train_the_inherited_solver, [10, 10], 1).get(120)
    parent = train_the_inherited_solver(10)
    for child in children:
        for ours, expected in zip(child, parent, strict=True):
            np.testing.assert_array_equal(ours, expected)


# Calls `act` in the middle of importing the module that the command line names.
DURING_AN_IMPORT = """
import os, signal, sys, threading, time, caffe_facade as caffe

class Trigger:
    def find_spec(self, name, *_):
        if name == sys.argv[1]:
            sys.meta_path.remove(self)
            act()

def run():
    return caffe.Net("net.prototxt", caffe.TEST).forward(x=[-1, 2])["y"].tolist()

sys.meta_path.insert(0, Trigger())
"""
FORK = """
child = os.fork()
if not child:
    signal.alarm(120)
    print(run(), flush=True)
    os._exit(0)
os.waitpid(child, 0)
"""


@pytest.fixture(params=["numba.core.cpu", "numba.np.polynomial"])
def module(request, monkeypatch):
    """Numba imports the first along with itself, and the second when it first compiles."""
    if request.param == "numba.np.polynomial":
        monkeypatch.setenv("CAFFE_FACADE_CACHE_CPU", os.path.abspath("cache"))
    return request.param


def output_of(script, module=""):
    write(inputs(x=(2,)) + layer("ReLU"), "net.prototxt")
    return run_python("-c", DURING_AN_IMPORT + textwrap.dedent(script), module).stdout


def test_ctrl_c_during_the_first_pass_leaves_the_process_usable(module):
    script = """
        def act():
            signal.raise_signal(signal.SIGINT)
        try:
            run()
        except KeyboardInterrupt:
            print("interrupted", sys.argv[1] in sys.modules)
        print(run(), signal.getsignal(signal.SIGINT) is signal.default_int_handler)
    """
    assert output_of(script, module) == "interrupted True\n[0.0, 2.0] True\n"


def test_a_child_forked_during_another_threads_first_pass_runs(module):
    script = """
        def act():
            begun.set()
            time.sleep(0.3)
        begun = threading.Event()
        threading.Thread(target=run).start()
        assert begun.wait(120)
    """
    assert output_of(textwrap.dedent(script) + FORK, module) == "[0.0, 2.0]\n"


def test_a_child_forked_while_the_user_compiles_with_numba_runs():
    script = """
        import caffe_facade.backends.cpu.ops
        from numba.core.compiler_lock import global_compiler_lock
        @global_compiler_lock
        def compile_slowly():
            begun.set()
            time.sleep(0.3)
        begun = threading.Event()
        threading.Thread(target=compile_slowly).start()
        begun.wait()
    """
    assert output_of(textwrap.dedent(script) + FORK) == "[0.0, 2.0]\n"


def test_a_second_process_compiles_only_what_is_damaged(monkeypatch):
    monkeypatch.setenv("CAFFE_FACADE_CACHE", "cache")
    assert "Compiling" in run_a_relu()
    assert "Compiling" not in run_a_relu()
    damaged, *others = Path("cache").glob("cpu/*/*")
    files = [path.stat().st_ino for path in others]
    damaged.write_bytes(damaged.read_bytes()[:100].ljust(damaged.stat().st_size))
    assert "Compiling" in run_a_relu()
    assert [path.stat().st_ino for path in others] == files


def test_another_cpu_takes_no_kernels_from_a_shared_cache(monkeypatch):
    script = "from caffe_facade.backends.cpu.compiler import _folder; print(_folder())"
    folders = {run_python("-c", script).stdout}
    for variable, value in ("NUMBA_CPU_FEATURES", ""), ("NUMBA_CPU_NAME", "generic"):
        monkeypatch.setenv(variable, value)
        folders.add(run_python("-c", script).stdout)
    assert len(folders) == 3


def test_an_unwritable_cache_costs_only_time(monkeypatch):
    Path("file").touch()
    monkeypatch.setenv("CAFFE_FACADE_CACHE", os.path.abspath("file/cache"))
    assert run_a_relu().count("Set CAFFE_FACADE_CACHE") == 1


def test_importing_and_building_do_not_load_numba():
    lenet_files()
    script = "import sys, caffe_facade as c; c.get_solver('solver.prototxt'); "
    script += "print(sorted({'numba', 'scipy', 'cuda.bindings', 'rich'} & set(sys.modules)))"
    assert run_python("-c", script).stdout.strip() == "[]"


@pytest.mark.parametrize("unit", [unit for unit in UNITS if UNITS[unit] != (LANES, REGISTERS)])
def test_kernels_are_right_for_other_vector_units(monkeypatch, unit):
    monkeypatch.setenv("VECTOR_UNIT", unit)
    if unit == "sse":  # Any x86 can run the real thing, which has no FMA and no masked access.
        monkeypatch.setenv("NUMBA_CPU_NAME", "generic")
        monkeypatch.setenv("NUMBA_CPU_FEATURES", "")
    options = "-qx", "-pno:cacheprovider", "-ptests.backends.vector_units", "-m", "not gpu"
    result = run_python("-m", "pytest", *options, "tests/backends/test_cpu_kernels.py", cwd=ROOT)
    assert result.returncode == 0, result.stdout
    assert f"lanes and registers: {UNITS[unit]}" in result.stdout


def test_numba_disable_jit_applies_to_the_users_functions_and_not_to_kernels(monkeypatch, tmp_path):
    monkeypatch.setenv("NUMBA_DISABLE_JIT", "1")
    monkeypatch.setenv("CAFFE_FACADE_CACHE_CPU", str(tmp_path / "cache"))
    net = write(inputs(x=(1, 2)) + layer("Softmax"))
    script = f"""
        import caffe_facade, numba
        print(caffe_facade.Net("{net}", caffe_facade.TEST).forward(x=[[3, 3]])["y"])
        print(numba.njit(run := lambda: 0) is run)
    """
    result = run_python("-c", textwrap.dedent(script))
    assert result.stdout.splitlines() == ["[[0.5 0.5]]", "True"], result.stderr
