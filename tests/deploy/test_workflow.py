"""The GitHub Actions workflow, as far as it can be checked without running it."""

import re
import sys
from pathlib import Path

from packaging_support import ROOT, run

WORKFLOW = ROOT / ".github/workflows/build.yml"


def test_actionlint_accepts_it():
    run(Path(sys.prefix).parent / "proxy/bin/actionlint", WORKFLOW)


def test_its_targets_are_the_makefiles():
    used = " ".join(re.findall(r"(?:run: |^ +)make (.+)", WORKFLOW.read_text(), re.MULTILINE))
    defined = re.findall(r"^([\w-]+):", (ROOT / "Makefile").read_text(), re.MULTILINE)
    assert "test-dist" in used
    assert set(used.split()) <= set(defined)
