"""`make build`: builds the libraries into the checkout, for this machine and this interpreter."""

import subprocess
import sys

from build_support import ROOT
from build_support.choice import choose, nvcc_requirements
from build_support.libraries import announcement, build
from build_support.machine import check_machine
from build_support.target import find_target
from build_support.toolkit import FETCHED

check_machine()
target = find_target(for_this_machine=True)
if requirements := nvcc_requirements(target):
    print(f"torch_reduce: fetching {requirements[0]} into {FETCHED}", file=sys.stderr)
    pip = [sys.executable, "-m", "pip", "install", "--quiet", "--no-warn-conflicts", "--upgrade"]
    # If pip fails, choose() finds no toolkit, and says what to do.
    subprocess.run([*pip, "--target", str(FETCHED), *requirements])
choice = choose(target)
print(announcement(choice), file=sys.stderr)
build(choice, ROOT / "torch_reduce", with_test_hooks=True)
