import os

import pytest

pytest.register_assert_rewrite("tests.parity.table")

# No OpenPBS comes with Debian, so these run only where PBS_EXEC names an install.
collect_ignore = [] if os.environ.get("PBS_EXEC") else ["test_qsub.py"]
