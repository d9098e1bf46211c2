"""Keeps a process from mixing the modules of two releases.

An upgrade replaces pq's files under running programs. Where a module may be imported long after a
program's start, `refuse_if_upgraded` comes first. Running programs of every earlier release may
import this module, so it needs nothing of theirs but `PilotError`.
"""

import os
import sys

from pilot.model.errors import PilotError


def refuse_if_upgraded(remedy: str = "Start this program again to use the new release.") -> None:
    loaded = getattr(sys.modules["pilot"], "_LOADED_VERSION", None)
    try:
        with open(os.path.join(os.path.dirname(__file__), "version.py")) as file:
            is_same = f'"{loaded}"' in file.read()
    except FileNotFoundError:  # pip is between removing the old files and writing the new
        is_same = False
    except OSError:  # as in a zip file, which is not upgraded in place
        return
    if not is_same:
        raise PilotError(f"pq was upgraded after this process had started. {remedy}")
