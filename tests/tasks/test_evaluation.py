"""`evaluate`, on models and data whose figures can be worked out."""

import json
import threading
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose
from PIL import Image

import litejit
from litejit.format import read, write
from litejit.graph import Quantization
from litejit.media.preprocessing import for_input
from litejit.tasks import measures, truth
from litejit.tasks.parallel import parallel_map
from tests.runtime import graphs
from tests.tasks import toys
from tests.tasks.toys import COLOURS, says

# The second red one is more green than red, and the second green one is nearly as blue.
PIXELS = np.uint8([[200, 0, 0], [100, 150, 0], [0, 200, 0], [0, 200, 180], [0, 0, 200], [9, 9, 90]])
TRUTH = np.array([0, 0, 1, 1, 2, 2])
PICTURES = np.broadcast_to(PIXELS[:, None, None], (6, 4, 4, 3))
BLUER = np.diag([1, 1, 1.25])
UNIT = {"mean": 0, "std": 255}


@pytest.fixture(autouse=True)
def models(folder):
    Path("plain.tflite").write_bytes(toys.colour_classifier())
    Path("bluer.tflite").write_bytes(toys.colour_classifier(BLUER, softmax=False))


def photos(names=COLOURS):
    paths = [Path("data", names[number], f"{at}.png") for at, number in enumerate(TRUTH)]
    for path, pixels in zip(paths, PICTURES, strict=True):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels.copy()).save(path)
    return paths


def in_folders(names):
    photos(names)
    return "data"


def in_npz(*arrays, **named):
    np.savez("data.npz", *arrays, **named)
    return "data.npz"


def in_csv(heading, rows):
    Path("data.csv").write_text("\n".join([heading, *rows]), "utf-8")
    return "data.csv"


def listed(heading, pattern):
    return in_csv(
        heading, [pattern.format(file=x, name=COLOURS[y], number=y) for x, y in zip(photos(), TRUTH, strict=True)]
    )


def flat(heading, pattern):
    rows = (",".join(map(str, x.ravel())) for x in PICTURES)
    return in_csv(
        heading, [pattern.format(values=x, name=COLOURS[y], number=y) for x, y in zip(rows, TRUTH, strict=True)]
    )


DATA = {
    "folders by label": (lambda: in_folders(["Red", "green", "2_blue"]), UNIT),
    "folders by number": (lambda: in_folders(["00", "01", "02"]), UNIT),
    "folders from 1": (lambda: in_folders("123"), UNIT | {"offset": -1}),
    "folders by WordNet id": (
        lambda: in_folders(["n00000009", "n00000001", "n00000005-azure"]),
        UNIT | {"labels": ["n00000009 red", "n00000001 green", "n00000005 blue, azure"]},
    ),
    "real values": (lambda: in_npz(image=PICTURES / 255, y=TRUTH), {}),
    "pixels, unnamed": (lambda: in_npz(PICTURES, TRUTH[:, None]), UNIT),
    "one-hot": (lambda: in_npz(x=PICTURES, labels=np.eye(3)[TRUTH]), UNIT),
    "names": (lambda: in_npz(x=PICTURES, kind=np.array(COLOURS)[TRUTH]), UNIT | {"truth": "kind"}),
    "Keras' split": (
        lambda: in_npz(x_train=PICTURES[:1], y_train=[0], x_test=PICTURES, y_test=TRUTH),
        UNIT | {"truth": "y_test"},
    ),
    "a list of files": (lambda: listed("\ufeffMy photos;\n\nname;note;Label", "{file};a, b;{name}"), UNIT),
    "with no headings": (lambda: listed("", "{number},{file}"), UNIT),
    "a row of values": (
        lambda: flat("id,label," + ",".join(f"p{at}" for at in range(48)), "7,{number},{values}"),
        UNIT,
    ),
    "with a name last": (lambda: flat("", "{values},{name}"), UNIT),
    "with a number last": (lambda: flat("", "{values},{number}"), UNIT | {"truth": "49"}),
}


@pytest.mark.parametrize(("make", "options"), DATA.values(), ids=DATA)
def test_every_form_of_the_data_gives_the_same_figures(make, options):
    result = litejit.evaluate(["plain.tflite", "bluer.tflite"], make(), **{"labels": COLOURS} | options)
    plain, bluer = result.models
    assert (result.count, result.labelled, result.unreadable) == (6, 6, [])
    assert (plain.top1.value, bluer.top1.value, bluer.top1_change.value) == (5 / 6, 4 / 6, -1 / 6)
    assert (plain.agreement, plain.snr, plain.top5, bluer.agreement.value) == (None, None, None, 5 / 6)
    logits = PIXELS / 255
    assert bluer.snr == pytest.approx(
        10 * np.log10((logits**2).sum() / ((logits @ BLUER - logits) ** 2).sum()), abs=1e-3
    )
    assert plain.size == Path("plain.tflite").stat().st_size and plain.latency > 0
    assert [(x.number, x.examples, x.right) for x in plain.classes] == [(0, 2, 1), (1, 2, 2), (2, 2, 2)]
    assert [[guess.number for guess in case.guesses] for case in result.disagreements] == [[1, 2]]
    assert [(case.truth, case.guesses[0].number) for case in result.mistakes] == [(0, 1)]


def test_top_five_breaks_ties_as_a_stable_sort_does_and_a_quantized_input_takes_real_values():
    rng = np.random.default_rng(0)
    x, y = rng.integers(0, 4, (200, 12)) / 4, rng.integers(0, 12, 200)
    model = toys.copying((1, 12), np.int8, quantization=Quantization.of(0.25, -3))
    [score] = litejit.evaluate(model, in_npz(x=x, y=y), threads=3).models
    hits = np.argsort(-x, kind="stable") == y[:, None]
    assert (score.top1.value, score.top5.value) == (hits[:, 0].sum() / 200, hits[:, :5].sum() / 200)


def test_a_background_class_is_lined_up():
    matrix = np.zeros((1001, 3))
    matrix[1:4] = np.eye(3)
    models = {"with": toys.colour_classifier(matrix), "without": toys.colour_classifier(matrix[1:])}
    labels = [*COLOURS, *(f"other {at}" for at in range(997))]
    for order in models, dict(reversed(models.items())):
        first, second = litejit.evaluate(order, in_folders(COLOURS), labels=labels, **UNIT).models
        assert (first.top1.value, second.top1.value, second.top5.value, second.agreement.value) == (5 / 6, 5 / 6, 1, 1)
        assert second.snr > 100
    notes = litejit.evaluate(models["with"], in_npz(PICTURES, TRUTH), **UNIT).notes
    assert notes == ["The truth's numbers seem off by one: with --offset 1, model 1 has a top-1 of 83.3%."]


def test_without_a_truth_the_models_are_compared():
    result = litejit.evaluate(["plain.tflite", "bluer.tflite"], in_folders(["", "", ""]), **UNIT)
    assert (result.labelled, result.models[1].top1, result.models[1].agreement.value) == (0, None, 5 / 6)
    assert result.disagreements[0].picture.getpixel((0, 0)) == (0, 200, 180)


def test_a_model_that_states_no_framing_sees_the_photos_as_its_companion_does():
    module = read(toys.colour_classifier())
    recorded = write(for_input(module, module.main.inputs[0], **UNIT, crop=0.5).recorded_in(module))
    Image.fromarray(np.pad(np.full((8, 8, 3), 200, np.uint8), [(8, 8), (8, 8), (0, 0)])).save("framed.png")
    first, second = litejit.evaluate(["plain.tflite", recorded], ".", **UNIT).models
    assert "middle 50%" in first.preprocessing and second.snr > 100


def test_models_that_do_not_classify_have_only_a_signal_to_noise():
    models = [toys.answering([np.full((1, 4, 4), level), np.ones((1, 2, 5))]) for level in (1, 1.1)]
    second = litejit.evaluate(models, in_folders(COLOURS), ignore_truth=True, **UNIT).models[1]
    assert (second.agreement, second.snr) == (None, pytest.approx(-10 * np.log10(0.01 / 2), abs=1e-3))


def test_every_example_starts_from_a_fresh_state():
    model = graphs.accumulator()
    [x] = litejit.load(model).inputs
    assert litejit.evaluate([model, model], in_npz(np.ones((40, *x.shape))), threads=3).models[1].snr > 100


FAULTS = {
    "no class for 'blue', 'green', 'red'. It has no labels": (lambda: in_folders(COLOURS), {}),
    "no class for 'mauve'. Its labels are 'red'": (lambda: in_folders(["red", "green", "mauve"]), {"labels": COLOURS}),
    "a file with the WordNet ids": (lambda: in_folders(["n01440764"] * 3), {"labels": COLOURS}),
    r"label of classes \[0, 1\]": (lambda: in_folders(["crane"] * 3), {"labels": ["crane", "crane", "owl"]}),
    "has class 3, .* --offset -1": (lambda: in_npz(PICTURES, TRUTH + 1), {}),
    "equally many rows": (lambda: in_npz(PICTURES, TRUTH[1:]), {}),
    "the truth's with --truth": (lambda: in_npz(a=PICTURES, b=TRUTH), {}),
    "not clear which column": (lambda: flat("", "{values},{number}"), {}),
    "none of the first 6 .* not pixels from 0 to 255": (lambda: in_npz(PICTURES / 256, TRUTH), {}),
    "no images, sounds or arrays": (lambda: ".", {}),
    "no examples in d.csv": (lambda: Path("d.csv").write_text("file,label\n") and "d.csv", {}),
    "absent does not exist": (lambda: "absent", {}),
}


@pytest.mark.parametrize(("message", "fault"), FAULTS.items(), ids=FAULTS)
def test_faults_are_named(message, fault):
    with pytest.raises(ValueError, match=message):
        litejit.evaluate("plain.tflite", fault[0](), **UNIT, **fault[1])


def test_all_of_imagenets_ids_need_no_table():
    ids = [f"n{number:08}" for number in range(0, 5000, 5)]
    assert [truth.resolve(ids[::-1], [], classes)[0][ids[7]] for classes in (1000, 1001)] == [7, 8]


class Page(HTMLParser):
    def __init__(self, markup):
        super().__init__()
        self.tags, self.words = set(), []
        self.feed(markup)

    def handle_starttag(self, tag, attributes):
        self.tags |= {tag, *dict(attributes)}

    def handle_data(self, data):
        self.words.append(data)


def test_the_command_goes_on_past_a_bad_file_and_users_text_stays_text():
    names = ["=red", "<blink>green", '"blue" onload="x']
    Path("labels.txt").write_text("\n".join(names))
    photos("012")[3].rename("data/1/' onload='&amp;.png")
    Path("data/0/0 [bold]junk.png").write_text("junk")
    line = "evaluate plain.tflite bluer.tflite --data data --mean 0 --std 255 --labels labels.txt -o a.html -o a.json"
    said = says(line, status=1)
    assert said.count("0 [bold]junk.png: it is not an image") == 1 and "6 examples; 1 more could not be read" in said
    assert "83.3% (43.6 to 97.0)" in next(row for row in said.splitlines() if row.startswith("plain "))
    page = Page(Path("a.html").read_text("utf-8"))
    assert "img" in page.tags and not {"blink", "onload"} & page.tags
    assert {*names, str(Path("1/' onload='&amp;.png"))} <= set(page.words)
    saved = json.loads(Path("a.json").read_text())
    assert saved["models"][1]["classes"][1] == {
        "class": 1,
        "label": names[1],
        "examples": 2,
        "right": 1,
        "mistaken_for": names[2],
    }


def test_intervals_are_the_published_ones():
    # Newcombe, "Two-sided confidence intervals for the single proportion", 1998.
    assert_allclose(
        [measures.share(81, 263)[1:], measures.share(0, 20)[1:]], [[0.2553, 0.3662], [0, 0.1611]], atol=1e-4
    )


def test_the_interval_of_a_change_covers_the_true_one():
    draws = np.random.default_rng(0).multinomial(200, [0.02, 0.05, 0.93], 2000)
    intervals = [measures.change(gained, lost, 200) for gained, lost, _ in draws]
    assert 0.94 < np.mean([x.low <= -0.03 <= x.high for x in intervals]) < 0.98


def test_the_stream_keeps_its_order_works_in_parallel_and_reads_only_a_little_ahead():
    taken, pair = [], threading.Barrier(2, timeout=60)

    def work(item):
        pair.wait()
        return -item

    for item, future in parallel_map(work, (taken.append(x) or x for x in range(50)), workers=2, ahead=4):
        assert future.result() == -item and len(taken) <= item + 5
    assert len(taken) == 50
