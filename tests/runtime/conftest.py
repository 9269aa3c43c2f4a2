import gc

import pytest

import litejit
from litejit.delegate.cpu import compiler


@pytest.fixture
def compiles(monkeypatch, tmp_path):
    """The partitions compiled during the test, which starts with an empty disk cache and no model in memory."""
    gc.collect()
    monkeypatch.setenv("LITEJIT_CACHE_DIR", str(tmp_path / "cache"))
    partitions, compile_graph = [], compiler.compile_graph

    def counted(partition, *arguments):
        partitions.append(partition)
        return compile_graph(partition, *arguments)

    monkeypatch.setattr(compiler, "compile_graph", counted)
    return partitions


@pytest.fixture
def allocated():
    def make(content, **options):
        interpreter = litejit.Interpreter(model_content=content, **options)
        interpreter.allocate_tensors()
        return interpreter

    return make
