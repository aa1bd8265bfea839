"""Downloads, from a loopback server and from a local folder of wheels."""

import threading
import zipfile
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler
from pathlib import Path

import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import sha256_of
from earthadapt.runtime.job import Job
from earthadapt.sources import downloads
from tests.project import Project
from tests.tiny import build, plan_of, tiles_of


@pytest.fixture
def serve(monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    servers, requests = [], []

    class Handler(SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

    def start(folder):
        servers.append(HTTPServer(("127.0.0.1", 0), partial(Handler, directory=folder)))
        threading.Thread(target=servers[-1].serve_forever, daemon=True).start()
        return f"http://127.0.0.1:{servers[-1].server_port}", requests

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def test_no_code_edit_repeats_a_download(tmp_path, serve):
    project = Project.create(tmp_path / "project")
    address, requests = serve(project.root / "rasters")
    pin = sha256_of(project.root / "rasters/rain.tif")
    project.edit("tiny.yaml", "rasters/rain.tif", f'{{url: "{address}/rain.tif", sha256: "{pin}"}}')
    project.run(options=["--until", "harmonise"])
    for file in (project.root / "src").rglob("*.py"):
        file.write_text(file.read_text() + "\nEDITED = True\n")
    project.run(options=["--until", "harmonise"])
    assert len(project.files("data/tiles")) == 2 and requests == ["/rain.tif"]


@pytest.mark.parametrize(
    ("file", "message"), [("rain.tif", "not the pinned 000"), ("no.tif", "404")]
)
def test_a_wrong_or_absent_download_is_named_and_not_kept(tiny, serve, monkeypatch, file, message):
    monkeypatch.setattr(downloads, "RETRIES", 0)
    raster = {"url": f"{serve(tiny / 'rasters')[0]}/{file}", "sha256": "0" * 64}
    with pytest.raises(UserError, match=message):
        build(tiles_of(plan_of(sources={"local": {"modalities": {"rain": {"raster": raster}}}})))
    assert not list(Path("downloads").rglob("*.tif"))


def test_a_wheel_is_fetched_with_pip_and_checked(tmp_path, monkeypatch):
    wheel = tmp_path / "layers-1.0-py3-none-any.whl"
    with zipfile.ZipFile(wheel, "w") as archive:
        archive.writestr(
            "layers-1.0.dist-info/METADATA", "Metadata-Version: 2.1\nName: layers\nVersion: 1.0\n"
        )
        archive.writestr("layers-1.0.dist-info/WHEEL", "Wheel-Version: 1.0\nTag: py3-none-any\n")
    monkeypatch.setenv("PIP_NO_INDEX", "1")
    monkeypatch.setenv("PIP_FIND_LINKS", str(tmp_path))
    job = Job("layers", "key", {}, tmp_path / "output.whl", tmp_path, tmp_path / "unused")
    with pytest.raises(UserError, match="not the pinned"):
        downloads.fetch_wheel(job, "layers==1.0", "0" * 64)
    with pytest.raises(UserError, match=r"could not download layers==2\.0"):
        downloads.fetch_wheel(job, "layers==2.0", "0" * 64)
    assert not job.output.exists()
    downloads.fetch_wheel(job, "layers==1.0", sha256_of(wheel))
    assert job.output.read_bytes() == wheel.read_bytes()
