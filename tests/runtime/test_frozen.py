import pickle
from dataclasses import FrozenInstanceError, field, replace

import pytest

from litejit.graph.frozen import frozen


@frozen
class Base:
    flag: bool = field(default=False, kw_only=True)


@frozen
class Box(Base):
    width: int
    height: int = 1
    notes: list = field(default_factory=list, compare=False, repr=False)


@frozen
class Crate(Box):
    pass


def test_it_is_a_value():
    box = Box(2, flag=True)
    assert list(vars(box).items()) == [("flag", True), ("width", 2), ("height", 1), ("notes", [])]
    assert repr(box) == "Box(flag=True, width=2, height=1)"
    assert len({box, replace(box, notes=[1]), pickle.loads(pickle.dumps(box))}) == 1
    assert len({box, replace(box, height=3), Crate(2, flag=True)}) == 3
    with pytest.raises(FrozenInstanceError):
        box.width = 3


@pytest.mark.parametrize(
    ("arguments", "named"), [((), {}), ((1, 2, [], True), {}), ((1,), {"depth": 1}), ((1,), {"width": 1})]
)
def test_wrong_fields_are_refused(arguments, named):
    with pytest.raises(TypeError, match="Box"):
        Box(*arguments, **named)
