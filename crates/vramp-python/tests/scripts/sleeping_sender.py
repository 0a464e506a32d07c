"""Sends a region's tensor to a process that has vramp or, with an argument, to one that lacks it."""

import os
import sys

import pytest
import vramp
from rig import MIB, filled, receiver, values

del os.environ["VRAMP_INSTALL"]
with vramp.region("sent"):
    sent = filled(20 * MIB, 1)
with vramp.region("other"):
    other = filled(20 * MIB, 2)
with receiver(*([] if sys.argv[1:] else ["-m", "vramp"])) as ask:
    assert ask(sent) == "{1}"
    pytest.raises(vramp.SleepError, vramp.sleep).match("another process")
    vramp.sleep("other")
    ask("drop")
    vramp.sleep()
    vramp.wake()
    assert ask(other) == "{2}" and ask(sent) == "{255}" and values(other) == {255}
print("slept")
