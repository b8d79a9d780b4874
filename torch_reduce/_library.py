"""Loads the compiled library, once it is known to match the torch that is running."""

import json
from pathlib import Path
from typing import Any

import torch

FOLDER = Path(__file__).resolve().parent
REBUILD = (
    "From the torch_reduce source, run: pip install --force-reinstall --no-deps --no-cache-dir ."
)


def library_path() -> str:
    """The shared library that a C++ program loads to get the operators."""
    return str(FOLDER / "libtorch_reduce.so")


def build_record() -> dict[str, Any]:
    """The torch and CUDA versions that the library was built with."""
    try:
        record: dict[str, Any] = json.loads((FOLDER / "build.json").read_text())
    except FileNotFoundError:
        raise ImportError(
            f"torch_reduce in {FOLDER} is not built. Run `make build` in its checkout, or leave "
            "the checkout to use an installed copy."
        ) from None
    return record


def _version_prefix(version: str, parts: int) -> str:
    return ".".join(version.split(".")[:parts])


def _load() -> None:
    record = build_record()
    built = record["torch"] + (f" with CUDA {record['cuda']}" if record["cuda"] else "")
    running = torch.__version__ + (f" with CUDA {torch.version.cuda}" if torch.version.cuda else "")
    advice = f"torch_reduce was built for torch {built}, but this is torch {running}. {REBUILD}"
    same_cuda = not record["cuda"] or _version_prefix(record["cuda"], 1) == _version_prefix(
        torch.version.cuda or "", 1
    )
    if (
        _version_prefix(record["torch"], 2) != _version_prefix(torch.__version__, 2)
        or not same_cuda
    ):
        raise ImportError(advice)
    try:
        torch.ops.load_library(library_path())
    except OSError as error:
        cause = str(error.__cause__ or error)
        detail = "This torch is another build." if "undefined symbol" in cause else cause
        raise ImportError(f"{advice}\n{detail}") from None


_load()
