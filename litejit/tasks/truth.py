"""From the ground truth as a data set writes it, by name, number or WordNet id, to the model's class number."""

from __future__ import annotations

import re
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence

from litejit.media.labels import IMAGENET_CLASSES

Truth = str | int

_WORDNET_ID = re.compile(r"n\d{8}")
_NUMBER = re.compile(r"\d{1,9}(\.0*)?")
_SHOWN = 3


def resolve(
    truths: Collection[Truth], labels: Sequence[str], classes: int, offset: int = 0
) -> tuple[dict[Truth, int], bool]:
    """The class of each truth, and whether all were numbers. `offset` is added to those that are."""
    ids = sorted(truth for truth in truths if isinstance(truth, str) and _WORDNET_ID.fullmatch(truth))
    # ImageNet's classes are in the order of their ids, so all of them together need no table.
    whole = len(ids) == IMAGENET_CLASSES and classes - len(ids) in (0, 1) and not any(map(_WORDNET_ID.match, labels))
    found: dict[Truth, int] = {name: at for at, name in enumerate(ids, classes - len(ids))} if whole else {}
    index, numbered = _index(labels), 0
    for truth in sorted(set(truths) - set(found), key=str):
        matches = next((index[key] for key in _keys(truth) if key in index), set()) if isinstance(truth, str) else set()
        if len(matches) > 1:
            raise ValueError(f"{truth!r} is the label of classes {sorted(matches)}; call it by one of these numbers")
        if matches:
            found[truth] = min(matches)
        elif isinstance(truth, int) or _NUMBER.fullmatch(truth):
            found[truth] = int(float(truth)) + offset
            numbered += 1
            if not 0 <= found[truth] < classes:
                raise ValueError(
                    f"the data has class {truth}{f' {offset:+}' if offset else ''}, but the model's go from 0 to "
                    f"{classes - 1}. If the data counts from 1, add --offset -1 (offset= in Python)"
                )
    if unknown := sorted(map(str, set(truths) - set(found))):
        raise ValueError(_advice(unknown, labels))
    return found, numbered == len(found)


def _index(labels: Sequence[str]) -> dict[tuple[str, str], set[int]]:
    index = defaultdict(set)
    for number, label in enumerate(labels):
        name = _WORDNET_ID.sub("", label).strip(" :,") or label
        keys = [("exact", label), ("plain", _plain(label)), ("plain", _plain(name))]
        keys += [("id", match) for match in _WORDNET_ID.findall(label)]
        keys += [("synonym" if at else "first", _plain(word)) for at, word in enumerate(name.split(","))]
        for key in keys:
            index[key].add(number)
    return index


def _keys(name: str) -> Iterator[tuple[str, str]]:
    """The ways in which a name can match a label, the strictest first."""
    yield "exact", name
    yield from (("id", match) for match in _WORDNET_ID.findall(name))
    for words in name, _WORDNET_ID.sub("", name), re.sub(r"^\d+[-_. ]", "", name):
        if plain := _plain(words):
            yield from ((kind, plain) for kind in ("plain", "first", "synonym"))


def _plain(name: str) -> str:
    return re.sub(r"[-_\s]+", " ", unicodedata.normalize("NFC", name).casefold()).strip()


def _advice(unknown: Sequence[str], labels: Sequence[str]) -> str:
    named = ", ".join(map(repr, unknown[:_SHOWN])) + (f" and {len(unknown) - _SHOWN} more" if unknown[_SHOWN:] else "")
    if _WORDNET_ID.match(unknown[0]) and not any(map(_WORDNET_ID.match, labels)):
        fix = "Give --labels a file with the WordNet ids, such as LOC_synset_mapping.txt or imagenet_class_index.json"
    elif labels:
        fix = f"Its labels are {', '.join(map(repr, labels[:_SHOWN]))} and so on; --labels gives others"
    else:
        fix = "It has no labels: give them with --labels, in the order of its outputs"
    return f"the model has no class for {named}. {fix}. To compare models only, add --ignore-truth"
