"""Each way to record a function as a graph: `record(function, *example)`."""

import io

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

needs_jit = pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch cannot script")


class Calling(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *arguments):
        return self.function(*arguments)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


def traced(function, *arguments):
    return reloaded(torch.jit.trace(function, arguments))


TRACED = pytest.param(traced, marks=needs_jit)


def exported(function, *arguments, **options):
    return torch.export.export(Calling(function), arguments, **options).module()


def exported_strictly(function, *arguments):
    return exported(function, *arguments, strict=True)


def exported_for_any_rows(function, *arguments):
    sizes = tuple({0: torch.export.Dim.AUTO} for _ in arguments)
    return exported(function, *arguments, dynamic_shapes=(sizes,))


def made_fx(function, *arguments):
    return make_fx(function)(*arguments)


def made_symbolic(function, *arguments):
    return make_fx(function, tracing_mode="symbolic")(*arguments)
