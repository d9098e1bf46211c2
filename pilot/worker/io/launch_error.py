"""Why a task could not be started, or its output not be written."""

import errno
import os

from pilot.model.errors import NO_SPACE
from pilot.protocol.messages import SHORT_OF_FILES, SHORT_ON_NODE

NO_RESOURCES = (errno.EAGAIN, errno.ENOMEM, errno.EMFILE, errno.ENFILE, errno.ENOBUFS)
# What a file system that has lost its server answers, if it does not hang.
_NO_ANSWER = (errno.ENOTCONN, errno.ECONNABORTED, errno.ETIMEDOUT, errno.ESHUTDOWN, errno.EHOSTDOWN)


class LaunchError(Exception):
    """The text names the host and the cause. With a `shortage`, the task is not to blame."""

    def __init__(
        self,
        what: str,
        cause: OSError | str,
        shortage: str | None = None,
        *,
        folder: str | None = None,
    ) -> None:
        """`folder` is the user's folder that was written to. Without it, it was the node's own."""
        why = cause if isinstance(cause, str) else cause.strerror
        self.shortage, self.full_folder = shortage, None
        self.errno = None if isinstance(cause, str) else cause.errno
        if isinstance(cause, OSError) and cause.errno in NO_SPACE:
            self.shortage, self.full_folder = SHORT_OF_FILES if folder else SHORT_ON_NODE, folder
        elif isinstance(cause, OSError) and cause.errno in _NO_ANSWER:
            self.shortage = SHORT_OF_FILES
        elif isinstance(cause, OSError) and cause.errno in NO_RESOURCES:
            self.shortage = SHORT_ON_NODE
            if cause.errno == errno.EAGAIN:
                why = "no more processes may be started there (see `ulimit -u`)"
        super().__init__(f"Cannot {what} on {os.uname().nodename}: {why}.")
