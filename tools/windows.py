"""Test litejit on Windows' CPython, under Wine.

    python tools/windows.py                                # a quick subset of the tests, and a linked export
    python tools/windows.py -m pytest tests/delegate -q    # any arguments of Python's

It needs x86-64 Linux, micromamba, uv, and Debian's wine, wine64 and gcc-mingw-w64-x86-64-win32. Python, the packages
and Wine's prefix, 1.2 GB in all, are kept in the user's cache folder.
"""

import os
import shutil
import subprocess
import sys
import tomllib
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import platformdirs

ROOT = Path(__file__).resolve().parents[1]
HOME = platformdirs.user_cache_path("litejit-windows")
PYTHON, VERSION = HOME / "python/python.exe", "3.12"

# Of these files, every test runs, but only one in so many of its cases.
SAMPLE = 12
SAMPLED = ["tests/cli/test_commands.py", "tests/tasks/test_evaluation.py", "tests/tasks/test_sound.py"]
WHOLE = [
    "tests/delegate/test_driver.py",
    "tests/delegate/test_mobilenets.py::test_v2",
    "tests/runtime/test_cache.py",
    "tests/runtime/test_weights.py",
    "tests/runtime/test_servers.py",
    "tests/runtime/test_aliases.py::test_a_program_that_never_used_litejit_is_reported_once",
    "tests/cli/test_benchmark.py::test_a_whole_report",
    "tests/cli/test_quantize.py::test_quantize_writes_a_model_and_a_report",
]
LINKED = "tests/delegate/test_export.py::test_windows_exports_a_model_that_the_documented_caller_runs"

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("LITEJIT_")} | {
    "WINEPREFIX": str(HOME / "prefix"),
    "WINEDEBUG": "-all",
    "WINEPATH": f"Z:{PYTHON.parent};Z:{PYTHON.parent / 'Library/bin'}",
    # Wine would offer to fetch .NET and a browser, open a debugger on a crash, and abort in `platform.uname`. NumPy
    # needs the C runtime that comes with Python, and not Wine's.
    "WINEDLLOVERRIDES": "mscoree,mshtml,winedbg.exe,winemenubuilder.exe,wbemprox=;ucrtbase=n,b",
    "PYTHONPATH": str(ROOT),
    "OPENBLAS_NUM_THREADS": "1",
}


def run(*command: object, **variables: str) -> int:
    """Wine's console needs pipes, and not a terminal or a file."""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.STDOUT}
    with subprocess.Popen(list(map(str, command)), cwd=ROOT, env=ENVIRONMENT | variables, **pipes) as process:
        process.stdin.close()
        while output := process.stdout.read1():
            os.write(1, output)
    return process.returncode


def check(*command: object, **variables: str) -> None:
    if run(*command, **variables):
        sys.exit(f"this failed: {' '.join(map(str, command))}")


def install_python() -> None:
    if not PYTHON.exists():
        where = "--root-prefix", HOME / "mamba", "--prefix", PYTHON.parent, "--platform", "win-64"
        check("micromamba", "create", "-qy", *where, "-c", "conda-forge", f"python={VERSION}", CONDA_OVERRIDE_WIN="10")
    tests = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["test"]
    packages = [name for name in tests if not name.startswith(("dask", "pytest-xdist"))]
    packages.append("safetensors==0.4.2")  # later ones need a DLL that Wine 8 lacks
    where = "--target", PYTHON.parent / "Lib/site-packages", "--python-platform", "windows", "--python-version", VERSION
    check(sys.executable, "-m", "uv", "pip", "install", "--quiet", *where, "--editable", ROOT, *packages)


def start_wine() -> None:
    """Its services outlive the command that starts them, so they get none of its pipes."""
    (HOME / "prefix").mkdir(exist_ok=True)
    for command in ["wineserver", "--persistent=10"], ["wine", "winecfg", "-v", "win10"]:
        subprocess.run(command, env=ENVIRONMENT, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def main(arguments: list[str]) -> int:
    if missing := [tool for tool in ("micromamba", "wine", "x86_64-w64-mingw32-gcc") if not shutil.which(tool)]:
        sys.exit(f"not installed: {', '.join(missing)}\n\n{__doc__}")
    HOME.mkdir(parents=True, exist_ok=True)
    with ThreadPoolExecutor() as pool:
        for job in pool.submit(install_python), pool.submit(start_wine):
            job.result()
        if arguments:
            return run("wine", PYTHON, *arguments)
        pytest = "-m", "pytest", "-q", "-p", "no:cacheprovider"
        whole = (f"--whole={path.partition('::')[0]}" for path in WHOLE)
        linked = pool.submit(run, sys.executable, *pytest, LINKED, LITEJIT_WINDOWS_PYTHON=str(PYTHON))
        return run("wine", PYTHON, *pytest, *WHOLE, *SAMPLED, f"--sample={SAMPLE}", *whole) or linked.result()


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
