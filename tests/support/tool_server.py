"""A stand-in for EO-Gym's tool server, with a record and a list of tools in the released layouts.

The routes and bodies are those of eo_gym/server/app.py. The contents are made up.
"""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field
from http.server import BaseHTTPRequestHandler
from pathlib import Path
from uuid import uuid4

from PIL import Image

from tests.support.server import listening

IMAGE = "EO_GYM_DATA/0a1b2c3d/0a1b2c3d4e5f.jpg"
PROMPT = "Look with a tool, then end with Final Answer: <answer>"
CROP = "crop_optical_or_sar_image"
COUNT = "get_object_bbox_by_optical_image"
OTHER = "basic_calculator"
GOLD_CROP = f"image_cache/crop_0a1b2c3d4e5f_{'7' * 32}.png"


def write_release(folder):
    (folder / IMAGE).parent.mkdir(parents=True)
    (folder / "image_cache").mkdir()
    Image.new("L", (12, 10)).save(folder / IMAGE)
    calls = [
        (CROP, {"image_url": IMAGE, "aoi": [0, 0, 0.5, 0.5]}, {"cropped_path": GOLD_CROP}),
        (COUNT, {"optical_image_urls": [GOLD_CROP], "text_prompt": "ship"}, {"boxes": 1}),
    ]
    messages = [
        {"role": "system", "content": PROMPT},
        {
            "role": "user",
            "content": f"<image>\nQuestion: [Selected image URL: {IMAGE}] How many ships?",
        },
    ]
    for number, (name, arguments, output) in enumerate(calls, start=1):
        function = {"name": name, "arguments": json.dumps(arguments)}
        call = {"id": f"call_{number}", "type": "function", "function": function}
        messages += [
            {"role": "assistant", "content": f"Action: {name}", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": call["id"], "content": json.dumps(output)},
        ]
    record = {
        "id": "feature_id_1",
        "images": [IMAGE],
        "tools": [],
        "messages": [*messages, {"role": "assistant", "content": "One.\nFinal Answer: 1"}],
        "gt_answer": "1",
        "data_source": "fair1_vhr",
        "question_type": "counting",
        "EO_task": "Object Counting",
    }
    (folder / "test_set.jsonl").write_text(json.dumps(record) + "\n")
    # The released schemas call a list of numbers a number.
    parameters = {
        "type": "object",
        "properties": {"aoi": {"type": "number"}},
        "additionalProperties": False,
    }
    names = [OTHER, CROP, COUNT]
    tools = {
        "all_tools": names,
        "skill_tools": {"fair1_vhr": [CROP, COUNT], "xbd": [OTHER]},
        "schemas": [{"name": n, "description": "A tool.", "parameters": parameters} for n in names],
    }
    (folder / "tools.json").write_text(json.dumps(tools))


@dataclass
class ToolServer:
    url: str = ""
    status: int = 200  # of /execute
    calls: list = field(default_factory=list)


@contextmanager
def serving_tools(folder):
    state = ToolServer()

    def execute(tool_name, arguments):
        if tool_name == CROP:
            crop = Path(folder, "image_cache", f"crop_0a1b2c3d4e5f_{uuid4().hex}.png").resolve()
            Image.new("RGB", (6, 5)).save(crop)
            return json.dumps({"cropped_path": str(crop)})
        if Path(arguments.get("optical_image_urls", ["absent"])[0]).is_file():
            return json.dumps({"boxes": 1})
        return "Error: no such image"

    class Handler(BaseHTTPRequestHandler):
        def log_message(self, *_):
            pass

        def do_GET(self):
            self.reply(*(200, {"status": "ok"}) if self.path == "/healthz" else (404, {}))

        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            state.calls.append(body)
            if self.path != "/execute" or self.headers["Content-Type"] != "application/json":
                self.reply(404, {"detail": "Not Found"})
            else:
                self.reply(state.status, {"output": execute(**body)})

        def reply(self, status, content):
            encoded = json.dumps(content).encode()
            self.send_response(status)
            self.send_header("Content-Length", str(len(encoded)))
            self.end_headers()
            self.wfile.write(encoded)

    with listening(Handler) as state.url:
        yield state
