"""The scripted EO-Gym agent of the example study, which knows seven kinds of question.

It reads only the question and the tools' outputs. `models/scripted.py` runs it in place of a model.
"""

import json
import re
from collections.abc import Callable, Generator
from typing import Any

from earthadapt.agents.models.scripted import Turns

Steps = Generator[tuple[str, dict[str, Any]], str, Any]
THIRDS = {"western": [0, 0, 0.333, 1], "middle": [0.333, 0, 0.667, 1], "eastern": [0.667, 0, 1, 1]}


def solve(question: str, tools: dict[str, dict[str, Any]]) -> Turns:
    """Answer with the solver whose pattern matches the question, or else `unknown`."""
    image = re.search(r"Images: (\S+)", question)
    for pattern, solver in SOLVERS.items():
        if image and (match := re.search(pattern, question)):
            try:
                return f"Final Answer: {(yield from solver(image[1], *match.groups()))}"
            except (LookupError, TypeError):  # a tool gave an error, or found nothing
                break
    return "Final Answer: unknown"


def _call(tool: str, **arguments: Any) -> Steps:
    # Inspect adds a line to an output that comes with a picture.
    return json.loads((yield tool, arguments).splitlines()[0])


def _boxes(image: str, thing: str) -> Steps:
    tool = "get_object_bbox_by_optical_image"
    return (yield from _call(tool, optical_image_urls=[image], text_prompt=thing))


def _count(image: str, thing: str) -> Steps:
    return (yield from _boxes(image, thing))["count"]


def _count_by_radar(image: str, thing: str) -> Steps:
    radar = (yield from _call("get_sar_from_optical", optical_image_path=image))["image_url"]
    tool = "get_object_bbox_by_sar_image"
    return (yield from _call(tool, sar_image_urls=[radar], text_prompt=thing))["count"]


def _direction(image: str, target: str, origin: str) -> Steps:
    a = (yield from _boxes(image, origin))["detections"][0]["bbox"]
    b = (yield from _boxes(image, target))["detections"][0]["bbox"]
    return (yield from _call("get_bbox_geospatial_relationship", loc_a=a, loc_b=b))["direction"]


def _water_area(image: str) -> Steps:
    tool, sensor = "compute_water_mask_by_multispectral", image.partition("_")[0]
    pixels = (yield from _call(tool, multispectral_image_path=image, sensor=sensor))["pixels"]
    return (yield from _call("basic_calculator", expression=f"{pixels} * 30 * 30"))["result"]


def _ndvi_change(image: str, third: str, day: str) -> Steps:
    tool, sensor = "get_next_multispectral", image.partition("_")[0]
    later = yield from _call(tool, ms_folder=image, sensor=sensor, reference_date=day)
    images = [image, later["ms_folder"]]
    crops = yield from _call("crop_multispectral_image", ms_folders=images, aoi=THIRDS[third])
    tool = "compute_ndvi_by_multispectral"
    means = []
    for crop in crops:
        statistics = yield from _call(tool, multispectral_image_path=crop["cropped_path"])
        means.append(statistics["mean"])
    return "rise" if means[1] > means[0] else "fall"


def _previous_date(image: str) -> Steps:
    tool, day = "get_previous_optical_image", image.partition("_")[2]
    return (yield from _call(tool, optical_image_path=image, reference_date=day))["capture_time"]


def _brightest_band(image: str) -> Steps:
    prompt = "Which band is brightest?"
    reply = yield from _call("analyze_optical_scene", optical_image_path=image, prompt_text=prompt)
    return max(reply["band_means"], key=reply["band_means"].get)


SOLVERS: dict[str, Callable[..., Steps]] = {
    r"How many separate (\w+) areas does the nearest SAR": _count_by_radar,
    r"How many separate (\w+) areas are there": _count,
    r"direction is the (\w+) from the (\w+)": _direction,
    r"square metres": _water_area,
    r"NDVI of the (\w+) third.* after ([\d-]+)": _ndvi_change,
    r"date of the optical image before": _previous_date,
    r"band is brightest": _brightest_band,
}
