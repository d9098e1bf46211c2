"""Checks that a library's objects count by their contents, whatever process makes them."""

import json
import os
import subprocess
import sys

_END = """
import json
from pilot.client.identity import fingerprint
print(json.dumps({name: fingerprint(each, lambda _: None).hex() for name, each in values.items()}))
"""


def assert_equal_until_changed(program):
    """The program makes a dict `values`, each of which depends on the number `N`."""

    def digests(number, seed):
        command = [sys.executable, "-c", f"N = {number}\n{program}{_END}"]
        env = os.environ | {"PYTHONHASHSEED": str(seed)}
        return json.loads(subprocess.check_output(command, env=env))

    first, again, changed = digests(1, 1), digests(1, 2), digests(2, 1)
    assert first == again
    assert [name for name in first if first[name] == changed[name]] == []
