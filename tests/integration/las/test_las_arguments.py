"""Bad arguments, failed writes and interrupts leave the user's files as they were."""

import os
import resource
import signal

import pytest
from las_files import WKT, assert_downsampled, write_las
from las_runs import OLDER, assert_both_refuse, contents_of, downsample, refusal


def test_bad_arguments(output, tmp_path):
    tile = write_las(tmp_path / "a.laz", 9)
    (tmp_path / "soft.laz").symlink_to(tile)
    (tmp_path / "hard.laz").hardlink_to(tile)
    (tmp_path / "folder.laz").mkdir()
    for name in ["a.laz", "soft.laz", "hard.laz", "folder.laz/../a.laz"]:
        assert "is one of the inputs" in refusal(tmp_path / name, tile)
        assert_both_refuse([tile, tmp_path / name], "are the same file", output)
    for name in ["folder.laz", "missing/b.laz", "b.las", "b.copc.laz"]:
        assert f"cannot write {tmp_path / name}" in refusal(tmp_path / name, tile)
    for voxel in [0, -1, "nan", "inf"]:
        assert "must be positive" in refusal(output, tile, voxel=voxel)
    assert "must be positive" in refusal(output, tile, "--chunk-points", 0)
    for path, cause in [
        (tmp_path / "missing.laz", "[Errno 2] No such file"),
        (tmp_path / "folder.laz", "it is not a regular file"),
        (output, "it is not a LAS or LAZ file"),
        (write_las(tmp_path / "b.las", 9, scale=-0.01), "it has scales"),
    ]:
        assert_both_refuse([path], f"cannot read {path}: {cause}", output)


def test_only_overwrite_replaces_a_file(tmp_path, monkeypatch):
    first, second = (write_las(tmp_path / name, 9) for name in ["a.laz", "b.laz"])
    assert f"cannot write {first}: it exists" in refusal(first, second, overwrite=False)
    downsample(tmp_path / "new.laz", second, overwrite=False)
    assert_downsampled(tmp_path / "new.laz", [second], 0.3)
    # This file appears while the output is being written.
    late = tmp_path / "late.laz"
    monkeypatch.setattr(os, "fsync", lambda _: late.write_bytes(OLDER))
    assert "it exists" in downsample(late, second, overwrite=False, check=False)
    assert late.read_bytes() == OLDER


def test_a_failed_write_leaves_the_older_output(output, tmp_path):
    tile = write_las(tmp_path / "a.laz", 3000, evlrs=[WKT])
    downsample(output, tile, voxel=0.1)
    size, limits = output.stat().st_size, resource.getrlimit(resource.RLIMIT_FSIZE)
    output.write_bytes(OLDER)
    for room in [100, size // 2, size - 100, size - 1]:
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
        try:
            message = refusal(output, tile, voxel=0.1)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        assert f"cannot write {output}" in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_an_interrupt_leaves_the_older_output(number, output, tmp_path, monkeypatch, request):
    tile = write_las(tmp_path / "a.laz", 9)
    # Sets the handler that a program has in a terminal, whatever the tests inherited.
    usual = signal.default_int_handler if number == signal.SIGINT else signal.SIG_DFL
    inherited = signal.signal(number, usual)
    request.addfinalizer(lambda: signal.signal(number, inherited))

    def interrupt(_):
        assert signal.getsignal(number) != signal.SIG_DFL, "it would end the tests"
        signal.raise_signal(number)

    monkeypatch.setattr(os, "fsync", interrupt)
    before = contents_of(tmp_path)
    if number == signal.SIGINT:
        with pytest.raises(KeyboardInterrupt):
            downsample(output, tile)
    else:
        downsample(output, tile, check=False)
    assert contents_of(tmp_path) == before
    assert signal.getsignal(number) == usual
