"""Downloads, from a loopback server and from a local folder of wheels."""

import random
import shutil
import zipfile
from functools import partial
from http.server import BaseHTTPRequestHandler
from pathlib import Path

import huggingface_hub
import pytest

from earthadapt.runtime.errors import UserError
from earthadapt.runtime.files import hash_file
from earthadapt.runtime.job import Job
from earthadapt.sources import downloads
from earthadapt.study.loading import load_grid
from earthadapt.study.plan import Plan
from earthadapt.workflow import checks
from tests.support.project import Project
from tests.support.release import write_release
from tests.support.server import listening, serving
from tests.support.tiny import build, plan_of, tiles_of

CONTENT = random.Random(0).randbytes(5000)


@pytest.fixture
def server(tmp_path, monkeypatch):
    monkeypatch.setattr(downloads, "FIRST_PAUSE_SECONDS", 0)
    (tmp_path / "file").write_bytes(CONTENT)
    with serving(tmp_path) as state:
        yield state


def fetch(server):
    scratch = server.folder / "scratch"
    scratch.mkdir(exist_ok=True)
    job = Job("file", "key", {}, scratch / "output", scratch, scratch / "unused")
    downloads.fetch_url(job, f"{server.url}/file")
    return job.output.read_bytes()


def test_a_broken_download_goes_on_from_where_it_stopped(server):
    server.faults += [{"cut": 600}] * 8 + [503]  # more breaks than retries, but each gets further
    assert fetch(server) == CONTENT
    assert server.starts == [*range(0, 4801, 600), 4800]


def test_retries_are_bounded_and_the_next_run_resumes(server):
    server.faults += [{"cut": 700}] + [503] * 100
    with pytest.raises(UserError, match=r"could not download .*503.* run again"):
        fetch(server)
    assert len(server.requests) == 2 + downloads.RETRIES
    server.faults.clear()
    assert fetch(server) == CONTENT
    assert server.starts[-1] == 700


@pytest.mark.parametrize("change", ["other content", "shorter", "no ranges"])
def test_a_download_starts_over_where_it_cannot_resume(server, change):
    server.faults += [{"cut": 700}, 404]
    with pytest.raises(UserError, match="404"):
        fetch(server)
    content = {"other content": CONTENT[::-1], "shorter": CONTENT[:300]}.get(change, CONTENT)
    (server.folder / "file").write_bytes(content)
    server.ranges = change != "no ranges"
    assert fetch(server) == content


def test_free_disk_is_checked_first_and_counts_dvcs_copy(server, monkeypatch, capsys):
    project = Project.create(server.folder / "project")
    size = (write_release(server.folder, ["soil_pH"]) / "soil_pH/soil_pH.h5").stat().st_size
    monkeypatch.chdir(project.root)
    changes = {"tasks": "soil_pH", "encoders": [], "sources": {"release": {"url": server.url}}}
    plan = Plan(load_grid({"study": "paper", **changes}))
    usage = shutil.disk_usage(".")._replace(free=3 * size)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage)
    outputs = {download.path for download in plan.downloads}
    with pytest.raises(UserError, match=r"not enough disk: .* for DVC's copy"):
        checks.announce_downloads(plan, outputs)
    assert "CC BY-NC 4.0, non-commercial" in capsys.readouterr().err
    shutil.rmtree(".dvc")
    checks.announce_downloads(plan, outputs)


@pytest.mark.parametrize(
    ("code", "message"), [("GatedRepo", "is gated. Accept its terms"), ("", "could not download")]
)
def test_gated_and_absent_weights_say_what_to_do(tmp_path, monkeypatch, code, message):
    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            self.send_response(403 if code else 404)
            self.send_header("X-Error-Code", code or "EntryNotFound")
            self.send_header("Content-Length", "0")
            self.end_headers()

    job = Job("weights", "key", {}, tmp_path / "output", tmp_path, tmp_path / "unused")
    with listening(Hub) as url:
        at_loopback = partial(huggingface_hub.hf_hub_download, endpoint=url, token=False)
        monkeypatch.setattr(huggingface_hub, "hf_hub_download", at_loopback)
        with pytest.raises(UserError, match=f"{message}.*local file under `weights`"):
            downloads.fetch_weights(job, "maker/model", "model.pt", "0" * 40)


def test_a_branch_of_weights_means_the_commit_that_it_first_stood_for(tiny, monkeypatch):
    first, later = "a" * 40, "b" * 40
    branches = {"main": first}

    class Hub(BaseHTTPRequestHandler):
        def do_HEAD(self):
            revision = self.path.split("/")[-2]
            self.commit = branches.get(revision, revision)
            self.send_response(200)
            for name in ("X-Repo-Commit", "ETag"):
                self.send_header(name, self.commit)
            self.send_header("Content-Length", "40")
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()
            self.wfile.write(self.commit.encode())

    def fetched(**settings):
        shutil.rmtree("downloads", ignore_errors=True)
        encoder = {"kind": "timm", "model": "resnet18.a1_in1k", "input": "image", **settings}
        weights = plan_of(encoders={"resnet": encoder}).recipes.weights("resnet")["weights"]
        return build(weights).read_text()

    with listening(Hub) as url:
        for name in ("hf_hub_download", "hf_hub_url"):
            at_loopback = partial(getattr(huggingface_hub, name), endpoint=url)
            monkeypatch.setattr(huggingface_hub, name, at_loopback)
        assert fetched() == first
        branches["main"] = later
        assert fetched() == first
        assert fetched(revision=later) == later
    assert Path("results/weight_commits.txt").read_text() == f"timm/resnet18.a1_in1k main {first}\n"


@pytest.mark.slow
def test_no_code_edit_repeats_a_download(tmp_path, server):
    project = Project.create(tmp_path / "project")
    address = f"{server.url}/project/rasters"
    pin = hash_file(project.root / "rasters/rain.tif")
    project.edit("tiny.yaml", "rasters/rain.tif", f'{{url: "{address}/rain.tif", sha256: "{pin}"}}')
    project.run(options=["--until", "harmonise"])
    for file in (project.with_own_code().root / "src").rglob("*.py"):
        file.write_text(file.read_text() + "\nid(True)\n")
    project.run(options=["--until", "harmonise"])
    assert len(project.files("data/tiles")) == 2
    assert len(server.requests) == 1


@pytest.mark.parametrize(
    ("file", "message"), [("rain.tif", "not the pinned 000"), ("no.tif", "404")]
)
def test_a_wrong_or_absent_download_is_named_and_not_kept(tiny, server, file, message):
    raster = {"url": f"{server.url}/rasters/{file}", "sha256": "0" * 64}
    with pytest.raises(UserError, match=message):
        build(tiles_of(plan_of(sources={"local": {"modalities": {"rain": {"raster": raster}}}})))
    assert not list(Path("downloads").rglob("*.tif"))


@pytest.mark.slow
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
    downloads.fetch_wheel(job, "layers==1.0", hash_file(wheel))
    assert job.output.read_bytes() == wheel.read_bytes()
