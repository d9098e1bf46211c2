"""What a real OpenPBS printed."""

import json
from pathlib import Path

from autoalloc.backends.host import Completed


def recording(name):
    return json.loads((Path(__file__).parent / "pbs_recordings" / f"{name}.json").read_text())


def recorded(name):
    """As a shell would return it."""
    fields = recording(name)
    streams = (fields[stream].encode(errors="surrogateescape") for stream in ("stdout", "stderr"))
    return Completed(fields["returncode"], *(data.decode(errors="replace") for data in streams))
