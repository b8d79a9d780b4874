"""Runs the scripts in examples/ inside this process, which saves starting torch again."""

import contextlib
import importlib
import io
import sys
from unittest import mock

from processes import ROOT

EXAMPLES = ROOT / "examples"


def example(name):
    with mock.patch.object(sys, "path", [str(EXAMPLES), *sys.path]):
        return importlib.import_module(name)


def run_example(name, *arguments, check=True):
    """Returns what the script printed on both streams, and checks its exit status.

    As in `processes.run`, `check` says whether the script should succeed.
    """
    output, status = io.StringIO(), None
    with (
        mock.patch.object(sys, "argv", [name, *map(str, arguments)]),
        contextlib.redirect_stdout(output),
        contextlib.redirect_stderr(output),
    ):
        try:
            example(name).main()
        except SystemExit as stop:
            status = stop.code
            print(status)
    assert (not status) == check, output.getvalue()
    return output.getvalue()
