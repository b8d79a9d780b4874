import json
import re
import shutil
import struct
from unittest import mock

import numpy as np
import oracle
import pytest
import torch
from oracle import assert_same_bits
from processes import FIXTURES, ROOT, python, run
from random_cases import DEVICES

import torch_reduce as tr

pytestmark = pytest.mark.slow
EXAMPLES = ROOT / "examples"


def test_the_demo():
    output = python("-m", "torch_reduce", "--points", 100_000)
    assert torch.__version__ in output
    errors = re.findall(r"reduce\.(?:mean|sum) .* us +([\d.]+) ulp", output)
    assert len(errors) == 2 * len(DEVICES)
    assert all(float(error) <= 0.5 for error in errors)


def test_pointnet(tmp_path):
    pytest.importorskip("onnxruntime")
    output = python(EXAMPLES / "pointnet.py", tmp_path, "--device", DEVICES[-1])
    assert float(re.search(r"accuracy (.*)", output)[1]) > 0.95
    assert output.count("agrees") == 3 + hasattr(torch.jit, "script")


def test_message_passing(device):
    output = python(EXAMPLES / "message_passing.py", "--device", device)
    before, after = re.search(r"force error from (.*) to (.*)", output).groups()
    assert float(after) < float(before) / 10
    assert "weights are equal" in output


def test_preprocess(tmp_path):
    pytest.importorskip("matplotlib")
    output = python(EXAMPLES / "preprocess.py", tmp_path / "plot.png")
    assert re.search(r"60000 points to \d{4}, radius 1.000", output)
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_preprocess_awkward_files(tmp_path):
    pytest.importorskip("matplotlib")
    image = np.indices((4, 5, 1)).transpose(1, 2, 3, 0).reshape(4, 5, 3)
    clouds = [
        (np.empty((0, 3)), "0 points to 0, radius 0.000"),
        (np.array([]), "0 points to 0, radius 0.000"),
        (np.full((2, 3), np.nan), "0 points to 0, radius 0.000"),
        (np.array([5e5, 5e6, 3]), "1 points to 1, radius 0.000"),
        (np.full((7, 4), 1e30, np.float32), "7 points to 1, radius 0.000"),
        (image.astype(">u2"), "20 points to 20, radius 1.000"),
        (np.where(image == 4, np.nan, image).astype(np.float16), "16 points to 16, radius 1.000"),
    ]
    files = [tmp_path / f"{number}.npy" for number in range(len(clouds))]
    for file, (array, _) in zip(files, clouds, strict=True):
        np.save(file, array)
    output = python(EXAMPLES / "preprocess.py", tmp_path / "plot.png", *files)
    assert re.findall(r"\d+ points to .*", output) == [line for _, line in clouds]
    np.save(files[0], np.ones((5, 2)))
    output = python(EXAMPLES / "preprocess.py", tmp_path / "plot.png", files[0], check=False)
    assert f"cannot read {files[0]}: it holds float64 [5, 2]" in output


def centroid_of(*arguments, ranks=1, **options):
    launcher = [
        "-m",
        "torch.distributed.run",
        "--nproc-per-node",
        ranks,
        "--standalone",
        "--local-addr",
        "127.0.0.1",
    ]
    command = [*(launcher if ranks > 1 else []), EXAMPLES / "las_centroid.py", *arguments]
    return python(*command, "--chunk-points", 7001, GLOO_SOCKET_IFNAME="lo", **options)


def write_las(path, count, version="1.4", point_format=6):
    laspy = pytest.importorskip("laspy")
    las = laspy.create(point_format=point_format, file_version=version)
    las.header.offsets, las.header.scales = [5e5, 5e6, 0], [0.001] * 3
    las.X, las.Y, las.Z = torch.randint(-(10**6), 10**6, (3, count)).numpy()
    las.write(path)
    return torch.from_numpy(laspy.read(path).xyz)


def write_uneven_laz(path, chunk_sizes):
    """Compressed in chunks of their own sizes, as COPC is. laspy alone writes no such file."""
    laspy, lazrs = pytest.importorskip("laspy"), pytest.importorskip("lazrs")
    points = write_las(path, sum(chunk_sizes))
    las = laspy.read(path)
    vlr = lazrs.LazVlr.new_for_compression(6, 0, use_variable_size_chunks=True)
    with mock.patch.object(lazrs, "LazVlr") as stand_in:
        stand_in.new_for_compression.return_value = vlr
        writer = laspy.open(path, "w", header=las.header, laz_backend=laspy.LazBackend.Lazrs)
    with writer:
        for end, size in zip(np.cumsum(chunk_sizes), chunk_sizes, strict=True):
            if end > size:
                writer.point_writer.compressor.finish_current_chunk()
            writer.write_points(las.points[end - size : end])
    return points


@pytest.mark.parametrize("ranks", [1, 2])
def test_las_centroid(ranks, tmp_path):
    files = {
        "a.laz": (60_001,),
        "empty.las": (0,),
        "one point.las": (1, "1.2", 3),
        "b.LAZ": (9, "1.2", 1),
    }
    points = torch.cat([write_las(tmp_path / name, *options) for name, options in files.items()])
    points = torch.cat([points, write_uneven_laz(tmp_path / "c.laz", [700, 9000, 33, 8000, 5])])
    output = centroid_of(*(tmp_path / name for name in [*files, "c.laz"]), ranks=ranks)
    assert f"{len(points)} points, centroid {oracle.mean(points).tolist()}" in output


def test_las_centroid_refuses_a_file_that_ends_early(tmp_path):
    path = tmp_path / "cut.las"
    write_las(path, 100)
    (record_size,) = struct.unpack_from("<H", path.read_bytes(), 105)
    path.write_bytes(path.read_bytes()[: -10 * record_size])
    assert f"cannot read {path}" in centroid_of(path, check=False)


def test_las_centroid_of_autzen(data):
    pytest.importorskip("laspy")
    reference = json.loads((data / "reference.json").read_text())["autzen_trim_ft"]
    expected = [float.fromhex(bits) for bits in reference["mean_hex"]]
    assert f"110000 points, centroid {expected}" in centroid_of(data / "autzen_trim.laz")


def test_las_centroid_of_a_copc_file(data):
    pytest.importorskip("laspy")
    output = centroid_of(data / "simple.copc.laz", ranks=2)
    centroid = json.loads(re.search(r"1065 points, centroid (.*)", output)[1])
    assert centroid == pytest.approx([637296.74, 851249.54, 434.10], abs=0.005)


def test_a_cpp_program_gets_the_same_bits(tmp_path):
    if not shutil.which("cmake"):
        pytest.skip("needs cmake")
    run(
        "cmake",
        "-S",
        EXAMPLES / "libtorch",
        "-B",
        tmp_path,
        f"-DCMAKE_PREFIX_PATH={torch.__path__[0]}",
    )
    run("cmake", "--build", tmp_path)
    assert "python" not in run("readelf", "--dynamic", tr.library_path()).split("RUNPATH")[0]
    stored = torch.load(FIXTURES / "every_operator_results.pt", weights_only=True)
    torch.save(stored["input"], tmp_path / "in.pt")
    for device in DEVICES:
        files = FIXTURES / "every_operator.pt", tmp_path / "in.pt", tmp_path / "out.pt"
        run(tmp_path / "run_model", tr.library_path(), *files, device)
        results = torch.load(tmp_path / "out.pt", weights_only=False)
        assert results[0].device.type == device
        assert_same_bits(results, stored["results"])
