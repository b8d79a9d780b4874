"""Checks that hold for both accumulators, for tensors and for arrays."""

import itertools
import sys
from pathlib import Path

import numpy as np
import torch

import torch_reduce

PACKAGE = str(Path(torch_reduce.__file__).parent)


def comparable(state):
    arrays = (torch.Tensor, np.ndarray)
    return {k: (v.dtype, v.tolist()) if isinstance(v, arrays) else v for k, v in state.items()}


def assert_same_state(actual, expected):
    """Every array of a state holds integers, so equal values have equal bits."""
    assert comparable(actual) == comparable(expected)


def traced(call, at_each_step):
    """Runs `call` under a tracer that calls `at_each_step` before each line of the package.

    In guard.py and locks.py, each bytecode instruction is a step too.
    """

    def trace(frame, event, _):
        name = frame.f_code.co_filename
        if not name.startswith(PACKAGE):
            return None
        frame.f_trace_opcodes = name.endswith(("guard.py", "locks.py"))
        at_each_step()
        return trace

    before = sys.gettrace()
    sys._getframe().f_trace_opcodes = True  # Python 3.12 looks for this before it traces.
    sys.settrace(trace)
    try:
        call()
    finally:
        sys.settrace(before)


def is_interrupted(call, step):
    steps = itertools.count()

    def interrupt():
        if next(steps) == step:
            raise KeyboardInterrupt

    try:
        traced(call, interrupt)
    except KeyboardInterrupt:
        return True
    return False


def check_interrupts(make, change):
    """Interrupts `change` at every step in turn, as Ctrl-C could.

    Each time, `revision` must tell whether the change took effect, and a retry must work.
    """
    accumulator = make()
    first, old = accumulator.revision, comparable(accumulator.state_dict())
    change(accumulator)
    new, outcomes = comparable(accumulator.state_dict()), set()
    accumulator = make()
    # An accumulator that an interrupt left unchanged is used for the next interrupt too, so that
    # any hidden damage adds up.
    for step in itertools.count():
        if not is_interrupted(lambda each=accumulator: change(each), step):
            break
        outcome = accumulator.revision - first
        assert comparable(accumulator.state_dict()) == {0: old, 1: new}[outcome], step
        outcomes.add(outcome)
        if outcome:
            # This raises if the thread still holds the lock.
            accumulator.merge(accumulator)
            accumulator = make()
    assert outcomes == {0, 1}
    assert comparable(accumulator.state_dict()) == new
