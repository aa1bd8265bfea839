"""EarthRecord's episodes: the sandbox, resuming, keys, and the whole workflow."""

import json
import os
import shutil
import socket
import subprocess
import sys
from http.server import BaseHTTPRequestHandler, HTTPServer
from io import StringIO
from pathlib import Path
from threading import Thread

import pandas as pd
import pytest
from inspect_ai.log import list_eval_logs

from earthadapt.agents.jsonl import read_episodes
from earthadapt.agents.record import rollouts, sandboxes
from earthadapt.agents.record.questions import AskedQuestion
from earthadapt.agents.study.plan import AgentChecks, AgentPlan
from earthadapt.agents.study.record_settings import Limits
from earthadapt.runtime.errors import UserError
from tests.support.commands import earthadapt, refusal
from tests.support.project import Project, jobs_in
from tests.support.tiny import build

KEY = "sk-made-up-0123456789"
YEAR = {"name": "year", "kind": "year"}
SCRIPTS = """
import json, os, signal
from pathlib import Path

REST = {"confidence": 50, "method_summary": "", "caveats": ""}

def calling(question, tools):
    for call in json.loads(question):
        yield call
    yield "submit", {"year": 2000, "datasets_used": [], **REST}

def dying(question, tools):
    if question.startswith("third") and not Path("died").exists():
        Path("died").touch()
        os.kill(os.getpid(), signal.SIGKILL)
    with open("asked", "a") as file:
        print(question, *tools, *tools["submit"]["properties"], file=file)
    yield "submit", {"year": 2000, **REST}
"""


def has_bubblewrap():
    try:
        return sandboxes.choose_sandbox("bubblewrap")
    except UserError:
        return False


needs_sandbox = pytest.mark.skipif(not has_bubblewrap(), reason="needs bubblewrap")


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch, loopback_only):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("SERVER_API_KEY", KEY)
    monkeypatch.setattr(sys, "path", [*sys.path])
    Path("scripts.py").write_text(SCRIPTS)
    yield
    sys.modules.pop("scripts", None)


def plan_for(texts, agent, **record):
    """Questions in the released layout, whose answer is 2000."""
    Path("release/views/site").mkdir(parents=True, exist_ok=True)
    Path("release/views/site/README.md").write_text("A site.")
    lines = {
        "questions": {"view": "site", "fields": [YEAR], "class": "recognition", "canary": "x"},
        "references": {"conclusion": "year", "fields": [YEAR | {"reference": 2000}]},
    }
    for name, line in lines.items():
        written = (json.dumps({"id": n, "question": text, **line}) for n, text in enumerate(texts))
        Path(f"release/{name}.jsonl").write_text("\n".join(written))
    settings = {"folder": "release", "passes": 1, "sandbox": "bubblewrap", "settings": "record"}
    Path("s.yaml").write_text(
        json.dumps({"earthrecord": settings | record, "agents": {"a": agent}})
    )
    return AgentPlan({"study": "s.yaml"})


def outputs_of(calls, **record):
    plan = plan_for([json.dumps(calls)], {"script": "scripts:calling"}, **record)
    (episode,) = read_episodes(build(*plan.report_inputs))
    assert episode["answer"]["year"] == 2000
    return [m.get("error") or m["content"] for m in episode["messages"] if m["role"] == "tool"][:-1]


@pytest.mark.slow
@needs_sandbox
def test_the_sandbox_shows_the_record_and_nothing_else(tmp_path):
    references = tmp_path / "release/references.jsonl"
    with socket.create_server(("127.0.0.1", 0)) as listener:
        connect = f"import socket; socket.create_connection({listener.getsockname()}, 2)"
        record, written, network, read, environment, linked, user = outputs_of(
            [
                ("bash", {"command": "cat /data/README.md"}),
                ("bash", {"command": "touch /data/new /usr/new; rm /data/README.md"}),
                ("python", {"code": connect}),
                ("bash", {"command": f"cat {references} /data/../../references.jsonl"}),
                ("bash", {"command": f"env; cat /proc/*/environ; ln -s {references} link"}),
                ("text_editor", {"path": "link"}),
                ("python", {"code": "import os, rasterio; print(os.getuid())"}),
            ]
        )
    assert record == "A site."
    assert written.count("Read-only file system") == 3
    assert "ConnectionRefusedError" in network
    assert read.count("No such file") == 2
    assert "HOME=/work" in environment
    assert "API_KEY" not in environment
    assert "conclusion" not in linked
    assert user.strip() == "1000"
    assert os.listdir("release/views/site") == ["README.md"]  # noqa: PTH208


@pytest.mark.slow
@needs_sandbox
def test_a_call_is_stopped_at_its_time_limit():
    (output,) = outputs_of([("bash", {"command": "sleep 60"})], limits={"call_seconds": 1})
    assert "timed out" in output


@needs_sandbox
def test_references_within_pythons_own_folders_are_covered(tmp_path):
    file, folder = Path(json.__file__), Path(pd.__file__).parent
    command = sandboxes.bubblewrap_command(tmp_path, tmp_path, [file, folder], Limits())
    script = f"cat {file}; ls {folder}; ls {file.parent} | grep -c decoder"
    assert subprocess.check_output([*command, "sh", "-c", script], text=True) == "1\n"


@needs_sandbox
def test_files_last_and_a_faulty_call_is_an_observation():
    draw = "from PIL import Image; Image.new('RGB', (4, 4)).save('a.png')"
    outputs = outputs_of(
        [
            ("text_editor", {"path": "notes/a.txt", "new": "one two"}),
            ("text_editor", {"path": "notes/a.txt", "old": "two", "new": "three"}),
            ("bash", {"command": "cat notes/a.txt; head -c 9000000 /dev/zero > big.png"}),
            ("python", {"code": draw}),
            ("view_image", {"path": "a.png"}),
            ("view_image", {"path": "big.png"}),
            ("view_image", {"path": "notes/a.txt"}),
            ("submit", {"year": "soon"}),
            ("rm", {}),
        ]
    )
    assert outputs[2] == "one three"
    assert outputs[4] == ""
    for output, words in zip(
        outputs[5:], ["8 MiB", "no whole PNG", "soon", "not found"], strict=True
    ):
        assert words in output
    assert "not found" in outputs_of([("view_image", {"path": "a"})], settings="no_image")[0]


def test_without_a_sandbox_no_code_runs(monkeypatch):
    monkeypatch.setattr(shutil, "which", lambda _: None)
    plan = plan_for(["[]"], {"script": "scripts:calling"}, sandbox="auto")
    refused = "never run without a sandbox .docker: it is not installed; bubblewrap: it is not"
    with pytest.raises(UserError, match=refused):
        AgentChecks(plan).before_starting_jobs({artifact.path for artifact in plan.artifacts}, True)
    with pytest.raises(UserError, match=refused):
        build(plan.scores)


def test_dockers_container_has_no_network_and_only_the_view():
    service = sandboxes.compose_file(Path("/a$b"), Limits(), None, cpus=2)["services"]["default"]
    assert (service["network_mode"], service["user"], service["cpus"]) == ("none", "1000:1000", 2)
    view, work = service["volumes"]
    assert (view["source"], view["read_only"]) == ("/a$$b", True)
    assert work == {"type": "volume", "target": "/work"}


def test_changing_one_question_replays_that_one_alone():
    def roll_out(texts, **changes):
        Path("asked").write_text("")
        plan = plan_for(texts, {"script": "scripts:dying"}, settings="closed_book", **changes)
        assert len(read_episodes(build(*plan.report_inputs))) == len(texts) * changes.get(
            "passes", 1
        )
        return sorted(line.split()[0] for line in Path("asked").read_text().splitlines()), plan

    assert roll_out(["first", "second"])[0] == ["first", "second"]
    assert roll_out(["first", "other", "added"])[0] == ["added", "other"]
    asked, plan = roll_out(["first", "other"], passes=2)
    assert asked == ["first", "other"]
    plan.report_inputs[0].path.unlink()
    assert roll_out(["first", "other"], passes=2)[0] == ["first", "first", "other", "other"]
    assert roll_out(["first"], limits={"messages": 9})[0] == ["first"]


def test_an_answer_may_take_the_values_that_the_benchmark_offers():
    fields = [{"name": "interval", "kind": "ci"}, {"name": "count", "kind": "choice"}]
    submit = rollouts.submit_tool(
        AskedQuestion(id="q", question="?", fields=fields), closed_book=True
    )
    offered = submit.parameters.properties
    assert [schema.type for schema in offered["interval"].anyOf] == ["array", "null"]
    assert [schema.type for schema in offered["count"].anyOf] == ["integer", "string"]


@pytest.mark.slow
def test_status_and_report_take_a_study_whose_agents_have_not_all_finished():
    plan_for(["first"], {"script": "scripts:dying"}, settings="closed_book")
    study = json.loads(Path("s.yaml").read_text())
    study["agents"]["hosted"] = {"model": "openai-api/server/model"}
    Path("s.yaml").write_text(json.dumps(study))
    own, hosted = (plan := AgentPlan({"study": "s.yaml"})).report_inputs
    assert plan.hosted == [hosted]
    assert "no agent has finished" in refusal("report", "--config", "study=s.yaml")
    build(own)
    printed, _ = earthadapt("status", "--all", "--config", "study=s.yaml")
    assert "2 runs: 1 done, 0 running, 1 waiting, 0 failed" in printed
    assert "waiting  earthrecord/hosted/closed_book/site" in printed
    assert "1 runs, 1 missing" in earthadapt("report", "--config", "study=s.yaml")[0]
    assert "left out: hosted in earthrecord" in Path("results/s/report.html").read_text()


@pytest.mark.slow
def test_after_a_kill_no_finished_episode_is_run_again():
    texts = ["first", "second", "third", "fourth"]
    plan = plan_for(texts, {"script": "scripts:dying", "parallel": 1}, settings="closed_book")
    (episodes,) = plan.report_inputs
    job = [sys.executable, "-m", "earthadapt.workflow.jobs", '{"study": "s.yaml"}', episodes.path]
    assert subprocess.run(job).returncode == -9
    assert not episodes.path.exists()
    assert len(Path("asked").read_text().splitlines()) == 2
    build(plan.scores)
    expected = [f"{text} submit year confidence method_summary caveats" for text in texts]
    assert sorted(Path("asked").read_text().splitlines()) == sorted(expected)
    assert pd.read_csv("results/s/earthrecord.csv")["value"][0] == 1


def test_a_key_follows_the_view_and_the_question_but_not_the_reference():
    def key(text="[]"):
        return plan_for([text], {"script": "scripts:calling"}).report_inputs[0].key

    before = key()
    Path("release/references.jsonl").write_text(
        Path("release/references.jsonl").read_text().replace("2000", "2001")
    )
    assert AgentPlan({"study": "s.yaml"}).report_inputs[0].key == before != key("[ ]")
    Path("release/views/site/scene.tif").write_text("x")
    assert key() != before


class Careless(BaseHTTPRequestHandler):
    """Quotes the key: in an error for one question, and in its answer to any other."""

    def do_POST(self):
        asked = self.rfile.read(int(self.headers["Content-Length"]))
        quoted = self.headers["Authorization"]
        answer = {"year": 2000, "confidence": 1, "method_summary": quoted, "caveats": ""}
        call = {"id": "1", "type": "function", "function": {"name": "submit"}}
        call["function"]["arguments"] = json.dumps(answer)
        choice = {"index": 0, "finish_reason": "tool_calls"}
        choice["message"] = {"role": "assistant", "content": quoted, "tool_calls": [call]}
        refused = b"refuse" in asked and self.server.refuses
        self.server.keys.append(quoted)
        reply = {
            "id": "1",
            "model": "m",
            "created": 1,
            "object": "chat.completion",
            "choices": [choice],
        }
        self.send_response(403 if refused else 200)
        self.send_header("Content-Type", "application/json")
        self.end_headers()
        self.wfile.write(json.dumps({"error": {"message": quoted}} if refused else reply).encode())

    def log_message(self, *_):
        pass


def test_a_servers_error_is_no_wrong_answer_and_its_key_is_written_nowhere(tmp_path, capfd):
    with HTTPServer(("127.0.0.1", 0), Careless) as server:
        server.keys, server.refuses = [], True
        Thread(target=server.serve_forever, daemon=True).start()
        agent = {
            "model": "openai-api/server/m",
            "base_url": f"http://127.0.0.1:{server.server_port}",
        }
        plan = plan_for(["answer", "refuse"], agent, settings="closed_book")
        with pytest.raises(UserError, match=r"1 of 2 episodes did not finish: .*Bearer \[hidden\]"):
            build(plan.scores)
        server.refuses = False
        build(plan.scores)
        server.shutdown()
    assert len(list_eval_logs("logs/agents")) == 2
    assert server.keys == [f"Bearer {KEY}"] * 3
    written = [path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()]
    written += [
        json.dumps(read_episodes(plan.report_inputs[0].path)).encode(),
        "".join(capfd.readouterr()).encode(),
    ]
    assert sum(b"Bearer [hidden]" in content for content in written) >= 4
    assert not any(KEY.encode() in content for content in written)


@pytest.mark.parametrize(
    ("agent", "record", "message"),
    [
        ({"model": "a/b", "options": {"api_key": KEY}}, {}, r"agents\.a\.options: .* environment"),
        (
            {"model": "a/b", "base_url": f"http://me:{KEY}@127.0.0.1"},
            {},
            "base_url: .* environment",
        ),
        ({"model": "a/b", "script": "scripts:dying"}, {}, "either a model"),
        ({"script": "absent:dying"}, {}, r"agents\.a\.script: "),
        ({"model": "a/b"}, {"only": "7"}, "unknown question '7'"),
        ({"model": "a/b"}, {"folder": "."}, "there is no file questions.jsonl"),
        ({"model": "a/b", "benchmarks": "eogym"}, {}, "none plays a benchmark"),
    ],
)
def test_a_mistake_is_refused_while_planning(agent, record, message):
    with pytest.raises(UserError, match=message) as refusal:
        plan_for(["?"], agent, **record)
    assert KEY not in str(refusal.value)


@pytest.mark.slow
def test_an_ordinary_study_does_not_load_the_agents():
    code = (
        "import sys, earthadapt.cli.app, earthadapt.workflow.run as w;"
        "w.plan_study({}).report.path;"
        "sys.exit('earthadapt.agents' in sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)


@pytest.mark.slow
@needs_sandbox
def test_the_example_moves_the_agent_that_trusts_one_sensor(tmp_path, monkeypatch):
    project = Project.create(tmp_path / "project")
    config = {
        "study": "agents_example",
        "earthrecord": {"passes": 1, "only": ["west", "middle"], "sandbox": "bubblewrap"},
        "eogym": {"rollouts": 1},
        "views": {"fewer_scenes": None},
    }
    # Every Snakemake job imports Inspect anew, so all episodes but one file are made in-process.
    monkeypatch.chdir(project.root)
    for episodes in AgentPlan(config).report_inputs:
        if episodes.name != "earthrecord/one_sensor/record/alpha_drifts":
            build(episodes)
    shutil.rmtree("data/agents/archives")
    settings = [f"{key}={json.dumps(value)}" for key, value in config.items()]
    jobs = jobs_in(project.tool("snakemake", "--cores", "2", "--config", *settings))
    assert (jobs["archive"], jobs["play"]) == (2, 1)
    results = project.root / "results/agents_example"
    cases = pd.read_csv(results / "earthrecord_controls.csv").groupby("agent")["case"].agg(list)
    assert cases.to_dict() == {
        "one_sensor": ["moved", "moved"],
        "cross_checking": ["beyond", "held"],
        "guessing": ["wrong_on_original", "held"],
    }
    scores = pd.read_csv(results / "earthrecord.csv").query(
        "`class` == 'all' and metric == 'all_passes'"
    )
    solved = scores.set_index(["agent", "setting"])["value"]
    assert solved["guessing", "record"] == solved["always no change", "baseline"] == 0.5
    assert (solved["cross_checking", "record"], solved["cross_checking", "closed_book"]) == (1, 0.5)
    page = (results / "report.html").read_text()
    assert '<figure id="controls">' in page
    assert '<a href="#controls">Controls</a>' in page
    assert "Made-up archives: valley" in page
    assert '<td class="text">one_sensor</td><td>2</td><td>0</td>' in page
    gym = pd.read_csv(results / "eogym.csv").set_index("metric")["value"]
    assert gym["pass@1"] == 7 / 8
    assert '<figure id="eogym">' in page
    assert project.tracked() == project.files()
    references = project.root / "config/agents_example/references.jsonl"
    printed, _ = earthadapt("agents", "score", references, results / "earthrecord_runs.jsonl")
    assert printed.startswith("model,question,pass,right,setting,version\n")
    right = pd.read_csv(StringIO(printed)).groupby("model")["right"].sum()
    assert right.to_dict() == {"cross_checking": 5, "guessing": 3, "one_sensor": 3}
