import subprocess
import sys

import pytest

import litejit
from litejit.api import compat

PROGRAM = """
import multiprocessing, sys
{before}

def imported():
    import tflite_runtime.interpreter as tflite
    from ai_edge_litert import interpreter
    from ai_edge_litert.interpreter import Interpreter, load_delegate
    import litejit
    return tflite.Interpreter is interpreter.Interpreter is Interpreter is litejit.Interpreter

if __name__ == "__main__":
    {install}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(imported(), pool.apply(imported), sys.argv[1:])
    sys.exit(3)
"""

WAYS = {
    "install": ([], "", "import litejit; litejit.install()"),
    "install after the real import": ([], "import ai_edge_litert.interpreter", "import litejit; litejit.install()"),
    "litejit python": (["-m", "litejit", "python", "-u"], "", "pass"),
}


@pytest.mark.parametrize(("launcher", "before", "install"), WAYS.values(), ids=WAYS)
def test_an_unchanged_program_and_its_children_get_litejit(launcher, before, install, tmp_path):
    # A child runs the program's top level again, so there the real import has the alias on its path.
    (tmp_path / "program.py").write_text(PROGRAM.format(before=before, install=install))
    line = [sys.executable, *launcher, tmp_path / "program.py", "--help", "x"]
    result = subprocess.run(line, capture_output=True, text=True, timeout=120)
    assert (result.stdout, result.stderr, result.returncode) == ("True True ['--help', 'x']\n", "", 3)


def test_the_real_packages_other_modules_still_import():
    code = "import litejit; litejit.install(); from ai_edge_litert import schema_py_generated, __version__"
    subprocess.run([sys.executable, "-c", code], check=True)


def test_the_package_itself_can_stand_in():
    assert all(getattr(litejit, name) is getattr(compat, name) for name in compat.__all__)
