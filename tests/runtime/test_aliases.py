"""`install` and `litejit python`, each in a process of its own."""

import os
import subprocess
import sys
from importlib.util import find_spec

import pytest

import litejit
from litejit.api import compat
from litejit.cli.python import _switches
from tests.runtime import graphs

LAUNCHER = ["-m", "litejit", "python"]
UNUSED = "litejit: the program ended without having opened a model with litejit\n"

PROGRAM = """
import multiprocessing, sys
{before}

def imported():
    import tflite_runtime.interpreter as tflite
    from ai_edge_litert import interpreter
    from ai_edge_litert.interpreter import Interpreter, load_delegate
    from ai_edge_litert.compiled_model import CompiledModel
    from ai_edge_litert.tensor_buffer import TensorBuffer
    import litejit
    newer = CompiledModel is litejit.CompiledModel and TensorBuffer is litejit.TensorBuffer
    return newer and tflite.Interpreter is interpreter.Interpreter is Interpreter is litejit.Interpreter

def opens():
    import tflite_runtime.interpreter as tflite
    return bool(tflite.Interpreter("model.tflite")) and imported()

if __name__ == "__main__":
    {install}
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(imported(), pool.apply(opens), sys.argv[1:])
    sys.exit(3)
""".lstrip()

WAYS = {
    "install": ([], "", "import litejit; litejit.install()"),
    "install after the real import": (
        [],
        "import ai_edge_litert.interpreter, ai_edge_litert.compiled_model",
        "import litejit; litejit.install()",
    ),
    "litejit python": ([*LAUNCHER, "-u"], "", "pass"),
}


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    """The processes start here, and find modules here."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def tensorflow(folder):
    """A package laid out as TensorFlow is."""
    (folder / "tensorflow/lite/python").mkdir(parents=True)
    for name, text in {
        "__init__": "from tensorflow import lite; keras = 'real'",
        "lite/__init__": "from tensorflow.lite.python.interpreter import Interpreter; TFLiteConverter = 'real'",
        "lite/python/__init__": "",
        "lite/python/interpreter": "class Interpreter: pass",
    }.items():
        (folder / f"tensorflow/{name}.py").write_text(text)


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], capture_output=True, text=True, timeout=120)
    return result.stdout, result.stderr, result.returncode


@pytest.mark.parametrize(("launcher", "before", "install"), WAYS.values(), ids=WAYS)
def test_an_unchanged_program_and_its_children_get_litejit(launcher, before, install, folder):
    (folder / "model.tflite").write_bytes(graphs.calculator())
    (folder / "program.py").write_text(PROGRAM.format(before=before, install=install))
    assert python(*launcher, "program.py", "--help", "-I") == ("True True ['--help', '-I']\n", "", 3)


def test_the_real_packages_other_modules_still_import():
    code = "import litejit; litejit.install(); from ai_edge_litert import schema_py_generated, __version__"
    assert python("-c", code) == ("", "", 0)


def test_packages_that_are_not_installed_are_supplied():
    code = (
        "import sys, litejit, litejit.api.compat, litejit.api.compiled_model; litejit.install(); sys.path.clear(); "
        "import ai_edge_litert.interpreter, tflite_runtime.interpreter; from ai_edge_litert.options import CpuOptions; "
        "print(tflite_runtime.__version__, ai_edge_litert.__path__, CpuOptions is litejit.CpuOptions)"
    )
    assert python("-c", code) == ("2.14.0 [] True\n", "", 0)


@pytest.mark.parametrize("before", ["pass", "import tensorflow"])
def test_an_installed_tensorflow_gets_the_interpreter_and_keeps_the_rest(before, tensorflow):
    code = (
        f"import sys, litejit; {before}; litejit.install(tensorflow=True); loaded = 'tensorflow' in sys.modules; "
        "import tensorflow as tf; print(loaded, tf.lite.Interpreter is litejit.Interpreter, tf.keras, "
        "tf.lite.TFLiteConverter)"
    )
    assert python("-c", code) == (f"{before != 'pass'} True real real\n", "", 0)


@pytest.mark.skipif(find_spec("tensorflow") is not None, reason="TensorFlow is installed")
def test_a_missing_tensorflow_is_supplied_only_when_asked_for():
    probe = "import importlib.util as util; print(util.find_spec('tensorflow'))"
    assert python(*LAUNCHER, "-c", probe)[0] == "None\n"
    code = (
        "import litejit, tensorflow as tf; from tensorflow.lite.python.interpreter import Interpreter; "
        "print(tf.lite.Interpreter is Interpreter is litejit.Interpreter, "
        "tf.lite.experimental.OpResolverType.BUILTIN_REF.value, hasattr(tf, 'keras'))"
    )
    assert python(*LAUNCHER, "--as-tensorflow", "-c", code)[0] == "True 2 False\n"


def test_a_program_that_never_used_litejit_is_reported_once(folder):
    code = "import subprocess, sys; subprocess.run([sys.executable, '-c', '']); sys.exit(4)"
    assert python(*LAUNCHER, "-c", code) == ("", UNUSED, 4)
    assert not list(folder.iterdir())


def test_the_users_own_sitecustomize_runs_too(folder):
    (folder / "sitecustomize.py").write_text("own = True")
    code = "import sys; print(sys.modules['sitecustomize'].own, 'litejit.api.aliases' in sys.modules)"
    assert python(*LAUNCHER, "-c", code)[0] == "True True\n"


@pytest.mark.parametrize(
    ("line", "letters"),
    [("-uI x.py -S", "uI"), ("-W -I -Xdev -E -m x -S", "E"), ("-Bc -I", "B"), ("- -I", ""), ("--version", "")],
)
def test_pythons_switches_are_told_from_the_programs(line, letters):
    assert "".join(_switches(line.split())) == letters


def test_a_switch_that_would_keep_litejit_out_is_refused():
    _, error, status = python(*LAUNCHER, "-I", "-c", "")
    assert "with -I" in error and status == 2


def test_the_package_itself_can_stand_in():
    assert all(getattr(litejit, name) is getattr(compat, name) for name in compat.__all__)
