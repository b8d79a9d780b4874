"""Ctrl-C and signal handlers in the midst of an accumulator's call."""

import math

import pytest
import torch
from accumulators import check_interrupts, comparable, traced

import torch_reduce as tr
import torch_reduce.numpy as trn
from torch_reduce._voxels import table

# After these two chunks a voxel table has spare rows.
EARLIER = [torch.arange(6.0)[:, None], torch.tensor([[6.0]])]
# A point in an old voxel and a point in a new one, both of which need words that the table's sums
# do not have yet, and a point that is left out.
CHUNK = torch.tensor([[1e-20], [7.5], [math.nan]])


def sums(*chunks, module=tr):
    accumulator = module.Accumulator()
    for chunk in chunks:
        accumulator.update(chunk)
    return accumulator


def voxels(*chunks, module=tr):
    accumulator = module.VoxelAccumulator(1)
    for chunk in chunks:
        accumulator.update(chunk)
    return accumulator


both = pytest.mark.parametrize("holding", [sums, voxels])


@both
@pytest.mark.parametrize("earlier", [[], EARLIER], ids=["first", "later"])
def test_update(holding, earlier, device):
    chunks = [chunk.to(device) for chunk in earlier]
    check_interrupts(lambda: holding(*chunks), lambda each: each.update(CHUNK.to(device)))


@both
def test_merge(holding):
    other = holding(CHUNK)
    check_interrupts(lambda: holding(*EARLIER), lambda each: each.merge(other))


@both
def test_load_with_arrays(holding):
    state = holding(CHUNK, module=trn).state_dict()
    check_interrupts(lambda: holding(module=trn), lambda each: each.load_state_dict(state))


def test_an_update_that_carries_and_grows(monkeypatch):
    monkeypatch.setattr(table, "_MOST_SUMMANDS", 2)
    check_interrupts(lambda: voxels(CHUNK[:2]), lambda each: each.update(CHUNK + 1))


@both
def test_revision_counts_calls_that_add_no_point(holding):
    accumulator = holding(CHUNK[:0], CHUNK[2:])
    accumulator.merge(holding())
    assert accumulator.revision == 3


@both
def test_a_signal_handler_may_save_but_not_change(holding):
    accumulator, seen, refusals = holding(*EARLIER), {}, []
    expected = {2: holding(*EARLIER), 3: holding(*EARLIER, CHUNK)}

    def save():
        seen.setdefault(accumulator.revision, []).append(comparable(accumulator.state_dict()))

    traced(lambda: accumulator.update(CHUNK), save)
    for revision, reference in expected.items():
        assert seen[revision] == [comparable(reference.state_dict())] * len(seen[revision])

    def change():
        try:
            accumulator.update(CHUNK)
        except RuntimeError as error:
            refusals.append(str(error))

    traced(lambda: accumulator.update(CHUNK), change)
    assert refusals and all("signal handler" in refusal for refusal in refusals)
    whole = holding(*EARLIER, CHUNK.repeat(accumulator.revision - 2, 1))
    assert comparable(accumulator.state_dict()) == comparable(whole.state_dict())
