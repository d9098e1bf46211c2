"""Pools of machines that are reached over SSH, and batch systems behind a login node."""

import warnings

# asyncssh warns of old ciphers as it loads, which is nothing that a user can act on.
warnings.filterwarnings("ignore", module="asyncssh")
