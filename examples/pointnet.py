"""Trains a small PointNet on padded clouds, then exports it in each way and checks the copies.

python examples/pointnet.py OUTPUT_FOLDER
"""

import argparse
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn

import torch_reduce

SHAPES = ("ball", "disc", "rod")
# Newer releases of torch have dropped TorchScript from Python.
FORMATS = ["torchscript"] * hasattr(torch.jit, "script") + ["export", "aotinductor", "onnx"]
Runner = Callable[[Tensor, Tensor], Tensor]


class PointNet(nn.Module):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.encode = nn.Sequential(
            nn.Linear(3, width), nn.ReLU(), nn.Linear(width, width), nn.ReLU()
        )
        self.classify = nn.Linear(2 * width, len(SHAPES))

    def forward(self, points: Tensor, lengths: Tensor) -> Tensor:
        centroids = torch.ops.reduce.mean(points, lengths, keepdim=True)
        features = self.encode(points - centroids)
        pooled = [torch_reduce.mean(features, lengths), torch_reduce.bounds(features, lengths).max]
        return self.classify(torch.cat(pooled, -1))


def make_batch(clouds: int, points: int, device: str) -> tuple[Tensor, Tensor, Tensor]:
    """Clouds of three shapes at random places, their lengths, and their labels."""
    labels = torch.randint(len(SHAPES), (clouds,))
    extents = torch.tensor([[1, 1, 1], [1, 1, 0.1], [1, 0.1, 0.1]])[labels, None]
    padded = torch.randn(clouds, points, 3) * extents + 1000 * torch.randn(clouds, 1, 3)
    lengths = torch.randint(points // 2, points + 1, (clouds,))
    return padded.to(device), lengths.to(device), labels.to(device)


def train(device: str) -> PointNet:
    model = PointNet().to(device)
    optimiser = torch.optim.Adam(model.parameters(), lr=0.01)
    for _ in range(60):
        points, lengths, labels = make_batch(32, 128, device)
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(points, lengths), labels).backward()
        optimiser.step()
    return model.eval()


def save_and_load(model: PointNet, inputs: tuple[Tensor, Tensor], way: str, folder: Path) -> Runner:
    if way == "torchscript":
        torch.jit.save(torch.jit.script(model), folder / "pointnet.pt")
        return torch.jit.load(folder / "pointnet.pt")

    any_length = ({1: torch.export.Dim.DYNAMIC}, None)
    program = torch.export.export(model, inputs, dynamic_shapes=any_length)
    if way == "export":
        torch.export.save(program, folder / "pointnet.pt2")
        return torch.export.load(folder / "pointnet.pt2").module()
    if way == "aotinductor":
        package = str(folder / "pointnet_compiled.pt2")
        torch._inductor.aoti_compile_and_package(program, package_path=package)
        return torch._inductor.aoti_load_package(package)

    import onnxruntime

    table = torch_reduce.onnx.translation_table()
    torch.onnx.export(
        program,
        f=folder / "pointnet.onnx",
        dynamo=True,
        custom_translation_table=table,
        verbose=False,
    )
    runtime = onnxruntime.InferenceSession(folder / "pointnet.onnx")

    def run(points: Tensor, lengths: Tensor) -> Tensor:
        feed = {"points": points.cpu().numpy(), "lengths": lengths.cpu().numpy()}
        return torch.from_numpy(runtime.run(None, feed)[0]).to(points.device)

    return run


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--formats", nargs="+", choices=FORMATS, default=FORMATS)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)

    torch.manual_seed(0)
    model = train(options.device).requires_grad_(False)
    points, lengths, labels = make_batch(200, 150, options.device)
    expected = model(points, lengths)
    print(f"accuracy {(expected.argmax(-1) == labels).float().mean():.2f}")
    for way in options.formats:
        copy = save_and_load(model, make_batch(200, 64, options.device)[:2], way, options.folder)
        torch.testing.assert_close(copy(points, lengths), expected, rtol=1e-3, atol=1e-3)
        print(f"{way}: agrees at another number of points")


if __name__ == "__main__":
    main()
