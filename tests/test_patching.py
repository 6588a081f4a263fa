from types import ModuleType
from unittest import mock

import pytest

from samerun.patching import replace_for_user

LAZY = """
import warnings

def draw():
    return 1

def __getattr__(name):
    if name != "old":
        raise AttributeError(name)
    warnings.warn("deprecated", stacklevel=2)
    return 2
"""


def test_a_patched_module_still_warns_at_its_caller():
    module = ModuleType("lazy")
    exec(LAZY, vars(module))
    replace_for_user(module, "draw", lambda original: original)
    with pytest.warns(UserWarning, match="deprecated") as caught:
        assert module.old == 2
    assert caught[0].filename == __file__
    assert module.draw() == 1
    assert not hasattr(module, "absent")


def test_only_the_users_code_gets_the_replacement_and_it_can_still_be_mocked():
    module = ModuleType("lazy")
    exec(LAZY, vars(module))
    replace_for_user(module, "draw", lambda original: lambda: original() + 10)
    assert (module.draw(), eval("module.draw()")) == (11, 1)  # code without a file is not the user's
    with mock.patch.object(module, "draw", lambda: 5):
        assert module.draw() == 5
    assert {module.draw() for _ in range(1000)} == {11}  # also once the interpreter has specialised the look-up
    del module.draw
    assert not hasattr(module, "draw")
