"""timm's weights: their mapping, preprocessing, and real photos."""

import hashlib

import huggingface_hub
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image
from safetensors.numpy import save_file

import litejit
from litejit import models
from litejit.format import read
from litejit.media import provenance
from litejit.models import building, pretrained
from litejit.models.names import parse
from litejit.models.network import assemble
from tests.models import checkpoints

PHOTOS = {"parrot.jpg": "macaw", "cat_720p.jpg": " cat", "hot_dog.jpg": "hotdog", "dragonfly.bmp": "dragonfly"}


@pytest.fixture
def weights(tmp_path):
    return checkpoints.save(tmp_path)


def test_v1_maps_onto_pytorchs_arithmetic(weights, tmp_path):
    content, _ = models.build_pretrained(f"{checkpoints.NAME}_fp32", tmp_path)
    x = np.random.default_rng(0).uniform(-1, 1, (3, 32, 32))
    found = litejit.load(content, outputs=["logits"], reference=True)(x.transpose(1, 2, 0)[None])
    assert_allclose(found[0], checkpoints.logits(weights, x), atol=1e-3)


def test_quantized_model_is_made_once(weights, tmp_path, monkeypatch):
    first, _ = models.build_pretrained(f"{checkpoints.NAME}_qu8", tmp_path)
    monkeypatch.delattr(building, "quantize_graphs")
    assert models.build_pretrained(f"{checkpoints.NAME}_qu8", tmp_path)[0] == first
    assert litejit.load(first, reference=True).inputs[0].dtype == np.uint8


@pytest.mark.parametrize("size", [(500, 375), (97, 301)])
def test_preprocessing_is_a_resize_and_then_a_centre_crop(size):
    image = Image.fromarray(np.random.default_rng(0).integers(60, 200, (size[1], size[0], 3), np.uint8))  # never clips
    width, height = (int(256 * side / min(size)) for side in size)
    left, top = round((width - 224) / 2), round((height - 224) / 2)
    crop = np.asarray(image.resize((width, height), Image.Resampling.BICUBIC))[top : top + 224, left : left + 224]
    assert_allclose(pretrained.IMAGENET(image, 224), pretrained.IMAGENET.normalized(crop), atol=2.1 / 255 / 0.224)


FAULTS = {
    "another width": ("mobilenet_v1_0.5_32", {}, r"conv_stem.weight has shape \[8, 3, 3, 3\], not \[16, 3, 3, 3\]"),
    "another family": ("mobilenet_v2_0.25_32", {}, "is not mobilenet_v2 at width 0.25"),
    "damaged weights": (checkpoints.NAME, {"model.safetensors": "junk"}, "cannot read .*model.safetensors"),
    "damaged config": (checkpoints.NAME, {"config.json": "junk"}, "not JSON"),
    "foreign config": (checkpoints.NAME, {"config.json": "{}"}, "needs a pretrained_cfg"),
}


@pytest.mark.parametrize(("name", "files", "message"), FAULTS.values(), ids=FAULTS)
def test_wrong_folders(weights, tmp_path, name, files, message):
    for file, text in files.items():
        (tmp_path / file).write_text(text)
    with pytest.raises(ValueError, match=message):
        models.build_pretrained(f"{name}_fp32", tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"blocks.9.0.conv.weight": [1]}, "has no place"), ({"bn1.bias": [np.nan] * 8}, "bn1.bias holds NaN")],
)
def test_weights_with_more_or_less_than_we_expect(weights, tmp_path, change, message):
    save_file({name: np.float32(array) for name, array in (weights | change).items()}, tmp_path / "model.safetensors")
    with pytest.raises(ValueError, match=message):
        models.build_pretrained(f"{checkpoints.NAME}_fp32", tmp_path)


def test_a_built_file_records_its_weights_preprocessing_and_classes(tmp_path, monkeypatch):
    (snapshot := tmp_path / "snapshots/0123abc").mkdir(parents=True)
    checkpoints.save(snapshot)
    monkeypatch.setattr(pretrained, "_locate", lambda variant, folder, name: snapshot / name)
    monkeypatch.setattr(building, "class_names", lambda: [f"thing {number}" for number in range(1000)])
    content, _ = models.build_pretrained(f"{checkpoints.NAME}_fp16")
    assert provenance.read(read(content))["weights"] == {
        "repository": pretrained.REPOSITORIES["mobilenet_v1"],
        "revision": "0123abc",
        "sha256": hashlib.sha256((snapshot / "model.safetensors").read_bytes()).hexdigest(),
    }
    Image.new("RGB", (50, 40)).save(tmp_path / "photo.png")
    predictor = litejit.Predictor(content, reference=True)
    assert all(guess.label == f"thing {guess.number}" for guess in predictor(tmp_path / "photo.png").classes)
    assert "middle 87.5% at 32x32 and become (pixel - [127.5, 127.5, 127.5])" in predictor.notes[0]


def test_v4_has_the_layers_of_pytorchs_own_export(shared):
    def layers(graph):
        weighted = [node for node in graph.nodes if node.op.name in ("CONV_2D", "DEPTHWISE_CONV_2D", "ADD")]
        return [
            (node.op.name, node.input(1).shape, node.output.shape, node.op.fused_activation_function)
            for node in weighted
        ]

    ours = assemble(parse("mobilenet_v4_small_fp32"), lambda x: (np.zeros(x.shape), np.zeros(x.shape[0])), centred=True)
    assert layers(ours) == layers(read((shared / "modern/mobilenetv4_conv_small_dynamic8.tflite").read_bytes()).main)


def test_without_a_network_the_message_says_how_to_go_on(monkeypatch):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(RuntimeError, match=r"huggingface.co/timm/mobilenetv1_100.*--weights"):
        models.build_pretrained("mobilenet_v1_qs8")


@pytest.mark.parametrize(
    "name", ["mobilenet_v2_fp32", "mobilenet_v3_large_fp16", "mobilenet_v3_small_qs8", "mobilenet_v4_small_fp32"]
)
def test_real_photos_are_named(name, shared):
    try:
        pretrained.Checkpoint(parse(name))
        pretrained.class_names()
    except RuntimeError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    results = models.Classifier(name).classify_files([shared / "corpus/photos" / photo for photo in PHOTOS], top=1)
    for [guess], ending in zip(results, PHOTOS.values(), strict=True):
        assert guess.label.endswith(ending)
