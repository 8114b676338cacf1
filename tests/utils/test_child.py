import os
import time

import psutil
import pytest

from jspec.utils.child import Child
from jspec.utils.errors import JspecError


def test_a_child_that_crashes_or_hangs_is_replaced():
    with Child() as child:
        with pytest.raises(JspecError, match="crashed"):
            child.call(os._exit, 1)
        hung = child.call(os.getpid)
        with pytest.raises(JspecError, match="stopped"):
            child.call(time.sleep, 600, seconds=0.01)
        with pytest.raises(ValueError, match="invalid literal"):
            child.call(int, "x")
        last = child.call(os.getpid)
    assert len({hung, last, os.getpid()}) == 3
    assert not psutil.pid_exists(hung) and not psutil.pid_exists(last)
