"""Makes an ONNX graph fail at run time on the inputs that the operators refuse.

ONNX has no assertion, and optimisers drop a node whose result is unused. So a check is a node that
gives 0 or fails, and that 0 is added to the checked input, on which every result depends.
"""

from torch_reduce.onnx._graph import INT64, Value, op, whole


def _zero_or_fail(is_bad: Value, rule: str) -> Value:
    """A node that gives 0 if all of `is_bad` is false, and fails otherwise.

    The runtime's error shows `rule` as the name of the node that failed.
    """
    zero, faults = whole(0), op.ReduceSum(op.Cast(is_bad, to=INT64), keepdims=0)
    # Range fails on every device if its step is 0. A Gather out of range would not do, as it gives
    # zeros on a GPU.
    numbers = op.Range(zero, whole(1), op.Cast(op.Equal(faults, zero), to=INT64))
    numbers.producer().name = rule
    return op.Squeeze(numbers, [0])


def _is_outside(entries: Value, most: Value) -> Value:
    return op.Or(op.Less(entries, whole(0)), op.Greater(entries, most))


def _differ(sizes: Value, wanted: Value) -> Value:
    """Whether two sizes differ. A runtime checks no dynamic sizes, and would broadcast a 1."""
    return op.Not(op.Equal(sizes, wanted))


def checked_index(index: Value, size: Value, members: Value = None) -> Value:
    """`index` as int64, checked to be below `size`, and to have `members` entries if given."""
    index, rule = op.Cast(index, to=INT64), "index must be below the size that it indexes"
    is_bad = op.GreaterOrEqual(index, size)
    if members is not None:
        is_bad = op.Concat(is_bad, _differ(op.Shape(index), members), axis=0)
        rule += ", and have an entry for each row"
    return op.Add(index, _zero_or_fail(is_bad, rule))


def checked_ptr(ptr: Value, members: Value) -> Value:
    ptr = op.Cast(ptr, to=INT64)
    # The offsets are in range and in order if the sequence 0, *ptr, members never decreases.
    falls = op.Greater(op.Concat(whole([0]), ptr, axis=0), op.Concat(ptr, members, axis=0))
    is_bad = op.Or(falls, op.Equal(op.Shape(ptr), whole(0)))
    return op.Add(ptr, _zero_or_fail(is_bad, "ptr must have offsets of rows, and not decrease"))


def checked_lengths(lengths: Value, batch: Value, rows: Value) -> Value:
    lengths = op.Cast(lengths, to=INT64)
    misfit = _zero_or_fail(_differ(op.Shape(lengths), batch), "lengths must have the batch's shape")
    outside = _zero_or_fail(_is_outside(lengths, rows), "lengths must lie in 0..N")
    return op.Add(lengths, op.Add(misfit, outside))


def zero_for_good_order(order: Value, rows: Value, is_checked: Value = None) -> Value:
    is_bad = _is_outside(order, op.Sub(rows, whole(1)))
    if is_checked is not None:
        is_bad = op.And(is_bad, is_checked)
    return _zero_or_fail(is_bad, "order must hold row numbers of x")


def zero_for_good_weights(weights: Value, members: Value) -> Value:
    is_bad = _differ(op.Shape(weights, end=1), members)
    return _zero_or_fail(is_bad, "weights must have an entry for each row")
