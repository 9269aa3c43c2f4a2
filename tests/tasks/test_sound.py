"""Sound files, at any rate and with any channels, in windows."""

import json
from pathlib import Path

import numpy as np
import pytest
import soundfile
from numpy.testing import assert_allclose

import litejit
from litejit.graph import Quantization
from tests.tasks import toys
from tests.tasks.toys import says


def tone(rate, seconds, pitch=200):
    return 0.5 * np.sin(2 * np.pi * pitch * np.arange(round(rate * seconds)) / rate)


FILES = [
    ("wav", "PCM_16", 8000, 1),
    ("wav", "PCM_24", 44100, 2),
    ("wav", "FLOAT", 96000, 6),
    ("flac", "PCM_16", 4000, 2),
    ("wav", "ULAW", 8000, 1),
]


@pytest.mark.parametrize(("suffix", "encoding", "rate", "channels"), FILES)
def test_any_file_gives_the_same_windows(suffix, encoding, rate, channels):
    gains = np.linspace(0.5, 1.5, channels) if channels > 1 else [1]
    soundfile.write(f"a.{suffix}", np.outer(tone(rate, 2.5), gains), rate, encoding)
    result = litejit.Predictor(toys.copying((1, 8000)), rate=8000)(f"a.{suffix}")
    assert [window.seconds for window in result.parts] == [(0, 1), (1, 2), (2, 2.5)]
    samples = result.outputs["y"].ravel()
    assert_allclose(samples[100:19900], tone(8000, 2.5)[100:19900], atol=0.02 if encoding == "ULAW" else 1e-3)
    assert not samples[20000:].any()


def test_what_is_too_high_for_the_models_rate_is_filtered_out():
    soundfile.write("a.wav", tone(48000, 1, pitch=7000), 48000)
    samples = litejit.Predictor(toys.copying((8000,)), rate=8000)("a.wav").outputs["y"]
    assert np.abs(samples[0, 200:-200]).max() < 1e-3


INPUTS = {
    "any length": (toys.copying((1, 1), signature=(1, -1)), 1),
    "16-bit samples": (toys.copying((1, 800, 1), np.int16), 2**15),
    "quantized": (toys.copying((1, 800), np.int8, quantization=Quantization.of(1 / 200)), 200),
}


@pytest.mark.parametrize(("model", "scale"), INPUTS.values(), ids=INPUTS)
def test_other_inputs(model, scale):
    soundfile.write("a.wav", tone(8000, 0.1), 8000)
    samples = litejit.Predictor(model, rate=8000)("a.wav").outputs["y"]
    assert_allclose(samples.ravel() / scale, tone(8000, 0.1), atol=0.003)


def test_refusals_name_their_cause():
    Path("copy.tflite").write_bytes(toys.copying((1, 800)))
    Path("features.tflite").write_bytes(toys.copying((1, 49, 10, 1)))
    soundfile.write("a.wav", tone(8000, 0.1), 8000)
    soundfile.write("empty.wav", np.zeros(0), 8000)
    wav = Path("a.wav").read_bytes()
    Path("odd.wav").write_bytes(wav[:20] + b"\x61\x01" + wav[22:])  # the code of WMA
    Path("b.m4a").touch()
    assert "--rate 16000" in says("run copy.tflite a.wav", status=1)
    assert "not a run of samples" in says("run features.tflite a.wav --rate 8000", status=1)
    says("run copy.tflite . --rate 8000 -o out.json", status=1)
    errors = [entry.get("error", "") for entry in json.loads(Path("out.json").read_text())]
    assert not errors[0] and "does not read AAC" in errors[1] and "no sound" in errors[2] and "encoding" in errors[3]


def test_yamnet_hears_a_tone_and_then_silence(shared):
    for name, samples in ("Sine wave", tone(44100, 0.975, 440)), ("Silence", np.zeros(44100)):
        Path("sounds", name).mkdir(parents=True)
        soundfile.write(f"sounds/{name}/a.flac", samples, 44100)
    soundfile.write("both.wav", np.concatenate([tone(22050, 0.975, 440), np.zeros(40000)]), 22050)
    model = shared / "corpus/models/yamnet_qs8.tflite"
    windows = litejit.Predictor(model)("both.wav").parts
    assert [windows[at].classes[0].label for at in (0, 2)] == ["Sine wave", "Silence"]
    assert litejit.evaluate(model, "sounds").models[0].top1.value == 1
