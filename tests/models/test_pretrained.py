"""timm's weights: their mapping, preprocessing, and real photos."""

import huggingface_hub
import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import litejit
from litejit import models
from litejit.models import building, pretrained
from litejit.models.names import parse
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
    monkeypatch.delattr(building, "quantize_calibrated")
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


def test_without_a_network_the_message_says_how_to_go_on(monkeypatch):
    def fail(*_):
        raise ConnectionError

    monkeypatch.setattr(huggingface_hub, "try_to_load_from_cache", lambda *_: None)
    monkeypatch.setattr(huggingface_hub, "hf_hub_download", fail)
    with pytest.raises(RuntimeError, match=r"huggingface.co/timm/mobilenetv1_100.*--weights"):
        models.build_pretrained("mobilenet_v1_qs8")


@pytest.mark.parametrize("name", ["mobilenet_v2_fp32", "mobilenet_v3_large_fp16", "mobilenet_v3_small_qs8"])
def test_real_photos_are_named(name, shared):
    try:
        pretrained.Checkpoint(parse(name))
        pretrained.class_names()
    except RuntimeError as error:
        pytest.skip(f"the Hugging Face hub cannot be reached: {error}")
    results = models.Classifier(name).classify_files([shared / "corpus/photos" / photo for photo in PHOTOS], top=1)
    for [guess], ending in zip(results, PHOTOS.values(), strict=True):
        assert guess.label.endswith(ending)
