"""Loads at the start what libraries would import only at first use.

A worker may run for days, and its installation may be upgraded or removed meanwhile. So it imports
nothing once it has started.
"""

import importlib

_LOADED_LATE = (
    "pwd",  # by `os.path.expanduser`
    "zmq.utils.z85",  # by the listener's thread
    # By `traceback`, to report a fault.
    *("ast", "linecache", "tokenize", "unicodedata"),
    # To read an access file again that an editor has saved.
    *("encodings.cp1252", "encodings.utf_8_sig", "encodings.utf_16_le", "encodings.utf_16_be"),
)


def preload() -> None:
    for name in _LOADED_LATE:
        importlib.import_module(name)
