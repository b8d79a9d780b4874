"""Looks for cliffs: shapes, types and data on which we are slower than eager torch."""

from benchmarks.cases.case import Function
from benchmarks.measure.timing import Inputs

# A name, the inputs, our call and torch's.
Point = tuple[str, Inputs, Function, Function]
