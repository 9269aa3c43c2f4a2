from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from tests import oracle
from tests.cases import CASES
from tests.format.editing import edited
from tools import check_folder


def test_a_folder_gets_a_row_for_each_file(tmp_path):
    (tmp_path / "good.tflite").write_bytes(edited())
    (tmp_path / "text.tflite").write_bytes(b"no model")
    result = CliRunner().invoke(check_folder.main, [str(tmp_path)])
    assert result.exit_code == 0
    assert "Of 2 files: agrees: 1; LiteRT does not run it: 1" in result.output


@pytest.mark.parametrize(
    ("name", "change", "verdict"),
    [
        ("stablehlo_add/int32/plain", lambda y: y ^ 1, "differs"),
        ("stablehlo_add/float32/plain", lambda y: y * 1.0001, "agrees"),
        ("stablehlo_add/float32/plain", lambda y: y * 1.01, "differs"),
        ("stablehlo_add/float32/plain", lambda y: y[1:], "differs"),
    ],
)
def test_a_wrong_answer_is_noticed(name, change, verdict):
    def ask(package, resolver, model, calls):
        return [list(map(change, answer)) for answer in oracle.run_calls(model, calls)]

    assert check_folder.check(CASES[name].model, SimpleNamespace(ask=ask), 0).verdict == verdict


def test_a_runtime_that_takes_too_long_fails():
    result = check_folder.check(edited(), oracle.Child(seconds=0), 0)
    assert (result.verdict, result.note) == ("fails", "it took over 0 s")
