"""Compiles the binding: the small library that makes the torch-free core into torch operators.

The build uses these modules too, in an environment that may have no torch. So they import only the
standard library and each other.
"""
