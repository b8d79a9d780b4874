"""Export to standard ONNX operators, and the results of the exported graphs."""

import io
import math

import model_table as table
import pytest
import torch
from model_table import ROWS, Model, Trainable, bounds, cloud, index_of, mean, rows
from torch.testing import assert_close

import torch_reduce as tr

onnxruntime = pytest.importorskip("onnxruntime")


def export(module, x, opset=None):
    program = torch.onnx.export(
        module.eval(),
        (x,),
        dynamic_shapes=({1: torch.export.Dim.DYNAMIC},),
        custom_translation_table=tr.onnx.translation_table(),
        dynamo=True,
        opset_version=opset,
        verbose=False,
    )
    assert opset in (None, program.model.opset_imports[""])
    assert {node.domain for node in program.model_proto.graph.node} == {""}
    runtime = onnxruntime.InferenceSession(program.model_proto.SerializeToString())
    return lambda x: [torch.from_numpy(part) for part in runtime.run(None, {"x": x.numpy()})]


@rows(onnx_refuses=None)
def test_runs_at_another_size(row):
    exported, x = export(Trainable(row.function), cloud("cpu")), cloud("cpu", 57)
    assert_close(exported(x), [row.function(x)])
    x[0, 2, 1], x[1, 1, 0], x[1, 30] = math.nan, math.nan, math.inf
    assert_close(exported(x), [row.function(x)], equal_nan=True)


def test_a_model_that_takes_gradients():
    def double_weights(x):
        weights = x[0].double().abs()
        means = (
            tr.mean(x[1], weights=weights[:, 0]),
            tr.scatter(x[1], index_of(x), 4, weights=weights),
        )
        return table.joined([*means, tr.segment(x[0], table.ptr_of(x))])

    functions = [
        *(mean, table.chosen_mean, table.weighted_mean, table.covariance),
        *(table.weighted_groups, table.gathered_softmax, double_weights),
        *(table.weighted_covariance, table.group_covariance, table.center, table.normalize),
    ]
    forces, x = table.traced_gradients(functions, cloud("cpu")), cloud("cpu", 57)
    assert_close(export(Model(forces), cloud("cpu"))(x), forces(x))


def test_the_gradient_of_a_maximum_is_refused():
    forces = table.traced_gradients([table.scatter], cloud("cpu"))
    with pytest.raises(torch.onnx.OnnxExporterError, match="gradient of a minimum or maximum"):
        export(Model(forces), cloud("cpu"))


@pytest.mark.parametrize("opset", [18, 20])
def test_the_file_has_the_opset_asked_for(opset):
    x = cloud("cpu")
    assert_close(export(Model(bounds), x, opset)(x), [bounds(x)])


def test_integers_ties_and_empty_clouds():
    def function(x):
        whole, index = (x[0] * 9).int(), index_of(x)
        none = torch.zeros(2, dtype=torch.int32)
        return [
            tr.sum(whole),
            tr.mean(whole, dtype=torch.float32),
            tr.scatter(whole, index, 4, "max", fill=-2),
            tr.scatter(whole[:, 0], index, x.size(1), "sum"),
            tr.scatter(whole, index, 4, dtype=torch.float32, weights=index - 1, fill=7),
            tr.scatter(x[0], index, 4, "sum", weights=index - 1, fill=7),
            tr.gather(whole, index.int(), -2),
            tr.gather(whole > 0, index[0], 1),
            *tr.group(index.int(), x.size(1)),
            *tr.group_min(whole // 9, index, 4, fill=5),
            tr.group_min(x[0] * 0, index, 4).indices,
            tr.group_max(x[0, :, 0] * 0, index, 4).indices,
            tr.mean(x, none, fill=3),
            tr.bounds(x, none).min,
            tr.covariance(x, none + 1).cov,
            *tr.bounds(whole.long() + 2**60, mask=index > 0),
            tr.bounds(whole[None].expand(2, -1, -1), none, fill=4).max,
            *tr.covariance(whole, weights=index, dtype=torch.float64, fill=3),
            *tr.normalize(x, none),
            *tr.normalize(x[0, :, 0].double() * torch.tensor(1e200, dtype=torch.float64)),
        ]

    x = cloud("cpu", 57)
    assert_close(export(Model(function), cloud("cpu"))(x), function(x), equal_nan=True)


def test_extreme_weights_and_clouds():
    def function(x):
        index, points = index_of(x), x[0]
        results = [tr.center((points + 5e6).float()), *tr.normalize((points.sign() * 5e4).half())]
        for weights in (x[1, :, 0].abs(), (x[1, :, 0] * 60).exp()):
            for scale in (x.new_tensor(1e-200), x.new_tensor(1e200)):
                scaled = weights * scale
                results += [
                    tr.mean(points * scale, weights=scaled) / scale,
                    tr.scatter(points * scale, index, 4, weights=scaled) / scale,
                    *tr.covariance(points, weights=scaled),
                    *tr.group_covariance(points, index, 4, weights=scaled, fill=0),
                ]
        return results

    example, x = (cloud("cpu", rows, torch.float64) for rows in (11, 57))
    assert_close(export(Model(function), example)(x), function(x))


@pytest.mark.parametrize("row", [row for row in ROWS if row.onnx_refuses])
def test_what_has_no_standard_form_is_refused_by_name(row):
    with pytest.raises(
        torch.onnx.OnnxExporterError, match=f'reduce(::|="){row.onnx_refuses}"? has no form'
    ):
        export(row.module(), cloud("cpu"))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.skipif(torch.__version__ < "2.9", reason="this torch leaves the name out")
def test_the_torchscript_exporter_names_the_operator():
    with pytest.raises(RuntimeError, match="reduce::mean"):
        torch.onnx.export(Model(mean), (cloud("cpu"),), io.BytesIO(), dynamo=False)
