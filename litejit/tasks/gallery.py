"""Examples that are worth a look, as small pictures with each model's answer."""

from __future__ import annotations

import base64
import io
from collections.abc import Sequence
from typing import NamedTuple

from PIL import Image, ImageOps

from litejit.media import page
from litejit.tasks.results import Guess

STYLE = """
.table + .table { margin-top: 1rem }
p { margin: .5rem 0 }
td:not(.figure) { min-width: 10rem }
th.figure { min-width: 6rem; white-space: normal; overflow-wrap: anywhere }
.gallery { display: grid; grid-template-columns: repeat(auto-fill, minmax(12rem, 1fr)); gap: 1.5rem 1rem }
figure { margin: 0; font-size: .85rem; line-height: 1.35 }
img { display: block; width: 100%; aspect-ratio: 4 / 3; object-fit: contain; background: #8882; margin-bottom: .3rem }
dl, dd { margin: 0 } dt, figcaption { opacity: .65; font-size: .75rem } dt { margin-top: .3rem }
.right::before { content: "\\2713  "; color: #1a9850 } .wrong::before { content: "\\2717  "; color: #e04a3a }
"""

_PICTURE_SIZE = (256, 192)


class GalleryItem(NamedTuple):
    name: str
    truth: int | None
    label: str | None  # of the truth
    guesses: list[Guess]  # each model's top class
    picture: Image.Image | None


def thumbnail(photo: Image.Image) -> Image.Image:
    return (
        ImageOps.contain(photo, _PICTURE_SIZE)
        if max(photo.size) < 100 * min(photo.size)
        else photo.resize(_PICTURE_SIZE)
    )


def gallery(cases: Sequence[GalleryItem], models: Sequence[str]) -> str:
    return '<div class="gallery">\n' + "\n".join(_figure(case, models) for case in cases) + "\n</div>"


def _figure(case: GalleryItem, models: Sequence[str]) -> str:
    entries = [] if case.label is None else ["<dt>truth</dt>", page.element("dd", case.label)]
    for model, guess in zip(models, case.guesses, strict=True):
        mark = "" if case.truth is None else f' class="{"right" if guess.number == case.truth else "wrong"}"'
        entries += [page.element("dt", model), f"<dd{mark}>{page.text(guess.label)} ({guess.score:.2f})</dd>"]
    return f"<figure>{_image(case)}{page.element('figcaption', case.name)}<dl>{''.join(entries)}</dl></figure>"


def _image(case: GalleryItem) -> str:
    if case.picture is None:
        return ""
    case.picture.save(file := io.BytesIO(), "JPEG", quality=80)
    return (
        f'<img alt="{page.text(case.name)}" src="data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}">'
    )
