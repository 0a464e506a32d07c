"""A quick set of generated programs. `python -m differential` runs the long one."""

import pytest
from rig import RELEASE, finish, start


@pytest.mark.usefixtures("cuda")
def test_programs_that_are_right_by_pytorchs_rules_are_right_under_both_allocators():
    output, _ = finish(start("-m", "differential", "--programs", 200))
    allocators = ["native", "vramp"] if RELEASE < (2, 13) else ["vramp"]
    assert output.splitlines() == [f"{it}: 200 right, 0 wrong" for it in allocators]
