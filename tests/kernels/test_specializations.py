"""The declared specializations cover what public calls reach.

Every other test checks this too, since pytest turns UndeclaredSignatureWarning into an error.
"""

import json
import subprocess
import sys
from pathlib import Path

from bagwood.kernels.grower.depth_first import grow_trees

SWEEP_SCRIPT = Path(__file__).parents[1] / "support" / "specialization_sweep.py"


def test_sweep_loads_only_declared_specializations():
    process = subprocess.run([sys.executable, SWEEP_SCRIPT, "0"], capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    reports = json.loads(process.stdout)
    for scope in ("common", "all"):
        assert reports[scope]["undeclared"] == []
        # Each specialization of the grower adds seconds to every build.
        assert grow_trees.__name__ not in reports[scope]["unreached"]
