"""A quick set of generated programs. `python -m differential` runs the long one."""

import pytest
from rig import finish, start


@pytest.mark.usefixtures("cuda")
def test_programs_that_are_right_by_pytorchs_rules_are_right_under_both_allocators():
    output, _ = finish(start("-m", "differential", "--programs", 200))
    assert output == "native: 200 right, 0 wrong\nvramp: 200 right, 0 wrong\n"
