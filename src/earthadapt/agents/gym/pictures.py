"""What a vision model is shown of a view."""

import base64
from io import BytesIO

import numpy as np
from PIL import Image

from earthadapt.agents.gym.site import SceneWindow, Site

COMPOSITES = (("red", "green", "blue"), ("nir", "red", "green"), ("nir", "red", "blue"))
LONGEST_SIDE = 512
Picture = np.ndarray  # (y, x, 3) uint8


def picture_of(site: Site, view: SceneWindow) -> Picture:
    """Draw a window in the colours of its whole scene. No data is black."""
    bands = view.scene.bands
    shown = next((each for each in COMPOSITES if set(each) <= set(bands)), (bands[-1],) * 3)
    values = np.stack([site.band(site.whole(view.scene), band) for band in shown], axis=-1)
    known = values[np.isfinite(values)]
    low, high = np.percentile(known, (1, 99)) if known.size else (0, 1)
    shades = (values[view.box.slices] - low) / (high - low) if high > low else None
    if shades is None:
        shades = np.where(np.isfinite(values[view.box.slices]), 0.5, 0)
    image = Image.fromarray((255 * np.nan_to_num(shades).clip(0, 1)).astype(np.uint8))
    factor = LONGEST_SIDE / max(image.size)
    size = max(1, round(image.width * factor)), max(1, round(image.height * factor))
    return np.array(image.resize(size, Image.Resampling.BOX))


def data_url(picture: Picture) -> str:
    content = BytesIO()
    Image.fromarray(picture).save(content, "PNG")
    return f"data:image/png;base64,{base64.b64encode(content.getvalue()).decode()}"
