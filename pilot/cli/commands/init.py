"""`pq init`: a first queue file, from what the cluster reports."""

import os

from autoalloc.backends.base import BackendError
from autoalloc.backends.survey import survey
from pilot.cli.base import command
from pilot.cli.render.terminal import note, say
from pilot.client.channel import Channel
from pilot.model.errors import Refused, ServerUnavailable
from pilot.protocol.folder import Folder, write_private
from pilot.queuefile.implicit import implicit_config
from pilot.queuefile.parse import parse_config
from pilot.queuefile.source import queue_file_path
from pilot.queuefile.starter import cluster_file, machine_file


@command("pq init")
def init() -> None:
    """Write a commented queue file from the cluster's partitions.

    It goes to $PQ_DIR/queues.yaml, never over an existing one.
    """
    folder = Folder()
    path = folder.queue_file
    exists = Refused(f"{path} exists already. Edit it, or move it away and run `pq init` again.")
    if os.path.lexists(path):
        raise exists
    text = _first_file()
    queues = parse_config(text, "the new queue file").queues
    folder.create()
    try:
        write_private(path, text.encode(), replace=False)
    except FileExistsError:
        raise exists from None
    say(path)
    note(f"Wrote the queues {', '.join(queues)}." if queues else "No partition is open at present.")
    note(_put_to_use(folder, text))


def _first_file() -> str:
    try:
        cluster = survey()
    except BackendError as error:
        raise Refused(f"{error}\nNo file was written. Try again once that answers.") from None
    if cluster:
        return cluster_file(*cluster)
    config = implicit_config()
    if config.origin != "machine":
        raise Refused(
            "This looks like a cluster, but neither scontrol nor qstat is on PATH. "
            "Load the batch system's module, or write the file by hand."
        )
    return machine_file(config.queues["local"])


def _put_to_use(folder: Folder, text: str) -> str:
    """Loads the new file into the server, if one runs, and returns what to tell the user.

    One often does: a refused `pq submit` starts a server without queues, and suggests `pq init`.
    """
    if (loaded := queue_file_path(folder)) != folder.queue_file:
        return f"pq still uses {loaded}. To change over: pq alloc load {folder.queue_file}"
    try:
        with Channel(folder) as channel:
            channel.api.load_queues(text, folder.queue_file)
    except ServerUnavailable:
        return "Look them over, then try one with `pq alloc test NAME`."
    return "The running server now uses them. After an edit, run `pq alloc load`."
