import signal

import pytest

from package_copy import PackageCopy

# A process started in the background inherits a SIGINT that is ignored, and tests press Ctrl-C.
signal.signal(signal.SIGINT, signal.default_int_handler)


@pytest.fixture
def package_copy(tmp_path):
    return PackageCopy(tmp_path)
