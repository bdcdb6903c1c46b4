"""ONNX files: which output is the embedding, what the digest covers, and graphs that mix their batch."""

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from onnx import TensorProto, helper, numpy_helper
from onnxruntime.quantization import quantize_dynamic

from cig_core.errors import InputError
from cig_core.models.encoders import load_encoder

CPU = torch.device("cpu")
IMAGES = torch.rand(3, 3, 8, 8, generator=torch.Generator().manual_seed(0)) * torch.tensor([1, 0.1, 3]).view(3, 1, 1, 1)


def graph(path, weights, outputs=("feature_vector",), shape=("B", 3, 8, 8), **saving):
    nodes = [
        helper.make_node("Flatten", ["pixels"], ["flat"]),
        helper.make_node("MatMul", ["flat", "weights"], ["feature_vector"]),
        helper.make_node("Softmax", ["feature_vector"], ["logits"]),
        helper.make_node("Softmax", ["feature_vector"], ["across_the_batch"], axis=0),
    ]
    inputs = [helper.make_tensor_value_info("pixels", TensorProto.FLOAT, shape)]
    named = [helper.make_tensor_value_info(name, TensorProto.FLOAT, [shape[0], 6]) for name in outputs]
    made = helper.make_graph(nodes, "test", inputs, named, [numpy_helper.from_array(weights, "weights")])
    path.parent.mkdir(exist_ok=True)
    onnx.save(helper.make_model(made, opset_imports=[helper.make_opsetid("", 17)], ir_version=9), path, **saving)
    return str(path)


@pytest.fixture
def weights(rng):
    return rng.normal(size=(192, 6)).astype(np.float32)


def test_the_user_names_one_of_several_outputs(tmp_path, weights):
    file = graph(tmp_path / "a.onnx", weights, ("logits", "feature_vector"))
    for name in (None, "features"):
        with pytest.raises(InputError, match=r"logits .*, feature_vector .*--onnx-output"):
            load_encoder(file, None, CPU, output=name)
    features, logits = (load_encoder(file, None, CPU, output=name) for name in ("feature_vector", "logits"))
    torch.testing.assert_close(
        features.encode_image(IMAGES), IMAGES.flatten(1) @ torch.tensor(weights), atol=1e-4, rtol=0
    )
    assert features.details()["output"] == "feature_vector"
    assert features.digest() != logits.digest()


def test_the_digest_covers_external_weights_of_any_name(tmp_path, weights):
    saving = {"save_as_external_data": True, "location": "tensors.bin", "size_threshold": 0}
    files = [
        graph(tmp_path / name / "a.onnx", scale * weights, **saving)
        for name, scale in zip("abc", (1, 2, 1), strict=True)
    ]
    assert (tmp_path / "a" / "a.onnx").read_bytes() == (tmp_path / "b" / "a.onnx").read_bytes()
    first, other, same = (load_encoder(file, None, CPU).digest() for file in files)
    assert first == same != other


def test_a_dynamically_quantised_graph_runs_one_picture_at_a_time(tmp_path, weights, cli, world):
    quantize_dynamic(graph(tmp_path / "a.onnx", weights), file := tmp_path / "quantised.onnx")
    session = onnxruntime.InferenceSession(file)
    alone = np.concatenate([session.run(None, {"pixels": image[None].numpy()})[0] for image in IMAGES])
    assert not np.allclose(session.run(None, {"pixels": IMAGES.numpy()})[0], alone, atol=1e-3)
    assert np.array_equal(load_encoder(str(file), None, CPU).encode_image(IMAGES), alone)
    ran = cli("run --model", file, world.flags()[:6], "--n 20 --subset 1 --attack none --batch-size 1")
    assert ran.code == 0, ran.err
    assert "one picture at a time" in world.results()["provenance"]["model_details"]["batches"]


def test_any_other_mixing_is_found_by_trying(tmp_path, weights):
    mixing = load_encoder(graph(tmp_path / "a.onnx", weights, ("across_the_batch",)), None, CPU)
    assert torch.equal(mixing.encode_image(IMAGES), torch.ones(3, 6))
    assert "batches" not in load_encoder(graph(tmp_path / "b.onnx", weights), None, CPU).details()


def test_an_input_that_is_not_square_is_refused(tmp_path, weights):
    with pytest.raises(InputError, match="16×4 images; only square"):
        load_encoder(graph(tmp_path / "a.onnx", weights, shape=("B", 3, 16, 4)), None, CPU)
