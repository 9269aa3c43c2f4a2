"""Greedy decoding beside LiteRT. LITEJIT_LANGUAGE_MODELS may name a folder of more files with the same signatures."""

import os
from pathlib import Path

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import litejit

MORE = sorted(Path(os.environ.get("LITEJIT_LANGUAGE_MODELS", "unset")).resolve().glob("*.tflite"))
PROMPT = np.resize(np.random.default_rng(0).integers(1000, size=23, dtype=np.int32), 65)
STEPS = 24
# Two logits this close, as a share of the range of all. LiteRT's own rounding of activations moves each logit of
# SmolLM2-135M by about 0.015 (RMS) from those of the same weights in floats.
NEAR_TIE = 0.04


class Decoder:
    def __init__(self, interpreter):
        prefill, self.decode = map(interpreter.get_signature_runner, ("prefill_64", "decode"))
        details = prefill.get_input_details()
        empty = {name: np.zeros(details[name]["shape"], np.float32) for name in details if name.startswith("kv_cache")}
        self.cache = prefill(tokens=PROMPT[None, :64], input_pos=np.arange(64, dtype=np.int32), **empty)

    def logits(self, token, position):
        self.cache = self.decode(tokens=np.int32([[token]]), input_pos=np.int32([position]), **self.cache)
        return self.cache.pop("logits").ravel()


@pytest.mark.parametrize("name", ["modern/toyllm_dynamic8.tflite", "modern/toyllm_int4b32.tflite", *map(str, MORE)])
def test_greedy_tokens_are_literts_but_for_near_ties(shared, name):
    ours, theirs = (Decoder(kind(model_path=str(shared / name))) for kind in (litejit.Interpreter, Interpreter))
    token, equal = PROMPT[-1], 0
    for position in range(64, 64 + STEPS):
        choice, logits = ours.logits(token, position).argmax(), theirs.logits(token, position)
        token = logits.argmax()
        assert logits[token] - logits[choice] <= NEAR_TIE * np.ptp(logits)
        equal += choice == token
    assert equal >= 0.75 * STEPS


@pytest.mark.parametrize("name", ["modern/toyllm_dynamic8.tflite", "modern/toyllm_int4b32.tflite"])
def test_a_cache_that_is_fed_back_stays_in_place_and_gives_the_runners_bits(shared, name):
    runners, cache = Decoder(litejit.Interpreter(shared / name)), litejit.Feedback()
    prefill, decode = (litejit.load(shared / name, signature=key, feedback=cache) for key in ("prefill_64", "decode"))
    prefill(tokens=PROMPT[None, :64], input_pos=np.arange(64))
    arrays = dict(cache.arrays)
    for position, token in enumerate(PROMPT[:4], 64):
        logits = decode(tokens=[[token]], input_pos=[position])
        np.testing.assert_array_equal(logits.ravel(), runners.logits(token, position))
    np.testing.assert_equal(dict(cache), runners.cache)
    assert all(cache.arrays[key] is array for key, array in arrays.items())
