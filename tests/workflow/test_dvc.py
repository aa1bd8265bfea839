"""DVC tracking, pruning and the published results."""

import re
import shutil

import pytest

from tests.support.project import GIT, jobs_in

pytestmark = pytest.mark.xdist_group("project")

MORE_TREES = "methods={trees: {iterations: 7}}"


@pytest.fixture
def published(project):
    project.earthadapt("publish")
    project.commit()
    return project


def test_a_clone_draws_every_figure_from_the_published_record(published, tmp_path):
    clone = published.clone(tmp_path / "clone")
    clone.tool("dvc", "pull")
    stages = {file.split("/")[1] for file in clone.files()}
    assert stages == {"records", "splits", "summaries", "examples"}
    assert "warning" not in clone.earthadapt("publish", "--check")
    shutil.rmtree(clone.root / "paper")
    assert clone.pending() == {"score": 1, "report": 1}
    clone.run()
    assert clone.call("git", "status", "--porcelain") == ""
    assert "harmonise" in clone.run(options=["--dry-run", "--forcerun", "evaluate"])
    clone.earthadapt("prune", "--config=training={epochs: 9}")
    assert clone.call("git", "status", "--porcelain") == ""
    # Remaking tiles that were not pulled must not drag their finished dependants along.
    assert clone.pending(MORE_TREES) == {"harmonise": 1, "baseline": 1, "score": 1, "report": 1}


@pytest.mark.parametrize("with_git", [True, False], ids=["clone", "source archive"])
def test_a_run_keeps_the_entries_that_were_not_pulled(published, tmp_path, with_git):
    clone, listed = published.clone(tmp_path / "clone"), published.tracked()
    if not with_git:
        (clone.root / ".git").rename(tmp_path / "git")
    clone.run("methods=[mean]", "seeds=[1, 2]", options=["records"])
    if not with_git:
        (tmp_path / "git").rename(clone.root / ".git")
    assert listed - clone.files()
    assert clone.files() - listed
    assert clone.tracked() == listed | clone.files()
    assert clone.call("git", "status", "--porcelain", "published") == ""


def test_the_closing_advice_shares_what_no_remote_has(published, tmp_path):
    clone = published.clone(tmp_path / "clone")
    output = clone.run("methods=[mean]", "seeds=[1, 2]", options=["records"])
    assert re.search(r"No remote has \d+ of the files it lists", output)
    advice = re.search(r"commit it: +(.*)", output)[1].replace("URL", str(tmp_path / "store"))
    for command in advice.split(" && "):
        clone.tool(*command.split())
    assert "No remote has" not in clone.tool("earthadapt", "snapshot")
    clone.commit()
    colleague = clone.clone(tmp_path / "colleague")
    colleague.tool("dvc", "pull")
    assert colleague.files() == clone.tracked()


def test_a_pull_after_data_dvc_is_restored_costs_no_file(published, tmp_path):
    clone = published.clone(tmp_path / "clone")
    sheet = clone.root / "data/raw/field_sheet.csv"
    sheet.parent.mkdir(parents=True)
    sheet.write_text("my plots")
    clone.run("methods=[mean]", "seeds=[1, 2]", options=["records"])
    own = {file: clone.read(file) for file in clone.files()}
    clone.call("git", "restore", "data.dvc")
    clone.tool("dvc", "pull")
    assert sheet.read_text() == "my plots"
    assert own.keys() - clone.files()
    assert "brought back from its cache" in clone.run(options=["--dry-run"])
    assert {file: clone.read(file) for file in own} == own


def test_a_new_key_with_the_bytes_of_an_absent_file_is_tracked_beside_it(project):
    (old,) = project.files("data/splits")
    before, new = project.tracked(), "data/splits/height/0123456789ab.npz"
    (project.root / old).rename(project.root / new)
    project.tool("earthadapt", "snapshot")
    assert project.tracked() == before | {new}


def test_publishing_replaces_the_record_and_the_check_tells_stale_from_broken(published):
    first = published.files("published")
    published.edit(
        "tiny.yaml",
        "methods: [ft, jt, ttt_geo]",
        "methods: {ft: null, lp: null, ttt: {budgets: [5]}, trees: {iterations: 7}}",
    )
    assert "warning: the published results are stale" in published.earthadapt("publish", "--check")
    assert "Run the study, then publish" in published.earthadapt("publish", status=2)
    published.run(options=["records"])
    assert published.files("published") == first
    assert "which published/ lacks" in published.earthadapt("publish", "--check", status=2)
    published.earthadapt("publish")
    second = published.files("published")
    assert first - second
    assert len(second) == 2 * len(published.tracked()) + 1
    (published.root / next(file for file in second if not file.endswith(".dir"))).unlink()
    assert "which published/ lacks" in published.earthadapt("publish", "--check", status=2)


def test_prune_lists_first_and_removes_only_this_studys_superseded_files(project):
    (original,) = (file for file in project.files() if "/trees/" in file)
    (project.root / "data/notes.txt").write_text("the user's own")
    (project.root / "other.yaml").write_text(
        "extends: tiny.yaml\nmethods: {trees: {iterations: 8}}"
    )

    def run_and_find_new(*changes):
        before = project.files()
        project.run(*changes, options=["records"])
        return project.files() - before

    (superseded,) = run_and_find_new(MORE_TREES)
    (shared,) = run_and_find_new("methods={trees: {iterations: 8}}")
    extra_seed = run_and_find_new("methods=[mean]", "seeds=[2]")
    project.run("study=other.yaml", options=["records"])
    before = project.files()

    listing = project.earthadapt("prune")
    assert superseded in listing
    assert "Nothing was deleted" in listing
    assert project.files() == before
    project.earthadapt("prune", "--yes")
    assert project.files() == before - {superseded}
    assert project.tracked() == before - {superseded, "data/notes.txt"}
    assert {original, shared, "data/notes.txt", *extra_seed} <= project.files()
    assert "Nothing is superseded" in project.earthadapt("prune")


def test_another_study_file_cannot_take_the_name_and_prune_the_first(project):
    (project.root / "trial").mkdir()
    (project.root / "trial/tiny.yaml").write_text("extends: ../tiny.yaml\nsplits: {seed: 7}")
    before, other = project.files(), "study=trial/tiny.yaml"
    assert "belongs to the study tiny.yaml" in project.run(other, status=2)
    assert "belongs to" in project.tool("earthadapt", "prune", "--config", other, "--yes", status=2)
    assert project.files() == before


def test_a_failed_run_still_tracks_what_it_finished(project):
    change = "methods={ft: {training: {peak_rate: 1e30, floor_rate: 1e30}}, trees: {iterations: 7}}"
    before = project.files()
    assert "training diverged" in project.run(change, status=1)
    assert len(project.files() - before) == 1
    assert project.tracked() == project.files()
    assert project.call("git", "status", "--porcelain", "paper", "results/tiny/scores.csv") == ""


def test_two_clones_with_different_seeds_merge_and_lose_nothing(project, tmp_path):
    project.tool("dvc", "remote", "add", "--default", "team", tmp_path / "remote")
    project.tool("dvc", "push")
    project.commit()
    ours, theirs = (project.clone(tmp_path / name) for name in ("ours", "theirs"))
    # Both make seed 2, with other timings in its records.
    for clone, seeds in ((ours, "seeds=[2, 3]"), (theirs, "seeds=[2, 4]")):
        clone.tool("dvc", "pull", "data/tiles", "data/splits", "data/summaries")
        clone.run("methods=[mean]", seeds, options=["--until", "score"])
        clone.tool("dvc", "push")
        clone.commit()
    everything = ours.tracked() | theirs.tracked()
    own = {file: ours.read(file) for file in ours.files()}

    conflicts = ours.call(*GIT, "pull", "--no-rebase", theirs.root, status=1)
    assert "conflict in data.dvc" in conflicts
    assert "conflict in results/tiny/art" not in conflicts
    ours.tool("earthadapt", "snapshot")
    ours.tool("dvc", "pull")
    assert ours.files() == ours.tracked() == everything
    assert own == {file: ours.read(file) for file in own}
    both = "methods=[mean]", "seeds=[1, 2, 3, 4]"
    assert jobs_in(ours.run(*both, options=["--until", "score"])) == {"score": 1}
    ours.tool("dvc", "push")
    ours.commit()

    theirs.call(*GIT, "pull", "--no-rebase", ours.root)
    theirs.tool("dvc", "pull")
    assert theirs.files() == everything
    assert b"<<<<" not in theirs.read("results/tiny/scores.csv")
    assert everything <= set(theirs.read("results/tiny/artifacts.txt").decode().splitlines())
