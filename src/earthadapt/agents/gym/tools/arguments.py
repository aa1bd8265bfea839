"""The types of arguments, and the names of sensors."""

import re
from datetime import date
from typing import Annotated

from pydantic import AfterValidator, BeforeValidator, Field

from earthadapt.agents.gym.site import Site, ToolError
from earthadapt.agents.gym.workspace import quoted
from earthadapt.runtime.settings import as_list

MOST_IMAGES = 20
# EO-Gym's own names stand for any sensor that is called so.
MISSIONS = {"ls": re.compile(r"(?i)ls|landsat"), "s2": re.compile(r"(?i)s2|sentinel.?2")}

Number = Annotated[float, Field(ge=-1e12, le=1e12)]
Corners = Annotated[list[Number], Field(min_length=4, max_length=4)]
Pixels = Annotated[int, Field(ge=1, le=10**9)]
Text = Annotated[str, Field(min_length=1, max_length=2000)]
Handles = Annotated[
    list[str], Field(min_length=1, max_length=MOST_IMAGES), BeforeValidator(as_list)
]
Day = Annotated[str, AfterValidator(lambda text: str(date.fromisoformat(text.strip()[:10])))]


def optical_sensors(site: Site, name: str) -> list[str]:
    known = sorted({scene.sensor for scene in site.scenes.values() if not scene.is_radar})
    mission = MISSIONS.get(name.lower())
    named = [each for each in known if each.lower() == name.lower()]
    if found := named or [each for each in known if mission and mission.match(each)]:
        return found
    raise ToolError(f"there is no optical sensor {quoted(name)}, only: {', '.join(known)}.")
