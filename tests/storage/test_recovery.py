"""No sequence of git's, DVC's and our commands costs an artifact, or one of the user's files."""

import os
import random
import shutil
from contextlib import chdir, suppress
from pathlib import Path

import pytest
from dvc.exceptions import DvcException
from dvc.repo import Repo

from earthadapt.keys.artifact import missing_artifacts
from earthadapt.runtime.files import hash_file
from earthadapt.storage.listing import cached_copy, listed_files
from earthadapt.storage.references import references_of, write_references
from earthadapt.workflow.planning import plan_study
from tests.support.commands import earthadapt
from tests.support.project import GIT, REPOSITORY, Project
from tests.support.released import finish, unpack
from tests.support.reports import skip_rendering
from tests.support.tiny import plan_of

TINY = "--config=study=tiny.yaml"
SHEET = Path("data/raw/202106301200.csv")  # its name could be a key


def git(*arguments):
    return Project(Path.cwd()).call(*GIT, *arguments)


def dvc(command, *arguments, **options):
    with Repo() as repository:
        getattr(repository, command)(*arguments, **options)


def files_in(folder):
    return {path: hash_file(path) for path in Path(folder).rglob("*") if path.is_file()}


def run(**changes):
    """Do what the workflow does, and return the folders in which something was trained."""
    earthadapt("status", TINY)
    plan = plan_study({"study": "tiny.yaml", **changes})
    write_references(plan.grid, references_of("tiny") | plan.data_files)
    trained = finish("tiny.yaml", **changes)
    earthadapt("snapshot")
    return trained


@pytest.fixture(scope="module")
def repository(tmp_path_factory):
    """A repository that has published the tiny study's record, and holds its checkpoints."""
    with chdir(folder := tmp_path_factory.mktemp("repository")):
        unpack(folder, "0.2.0")
        shutil.rmtree(".dvc")
        Path("data.dvc").unlink()
        Path(".dvc").mkdir()
        for file in (".gitignore", ".dvc/config", ".dvc/.gitignore"):
            shutil.copy(REPOSITORY / file, file)
        git("init", "--quiet")
        run()
        with pytest.MonkeyPatch.context() as monkeypatch:
            skip_rendering(monkeypatch)
            earthadapt("report", TINY)
        earthadapt("publish", TINY)
        git("add", "--all")
        git("commit", "--quiet", "--message", "Publish")
    return folder


@pytest.fixture
def clone(repository, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    git("clone", "--quiet", repository, ".")


@pytest.fixture
def trained(clone, repository):
    """A clone that has trained the tiny study itself, and holds a file of the user's."""
    shutil.copytree(repository / "data", "data")
    SHEET.parent.mkdir()
    SHEET.write_text("my plots")
    earthadapt("snapshot")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_random_sequences_of_commands_lose_nothing(trained, seed):
    generator, seeds = random.Random(seed), [1]

    def run_another_seed():
        seeds.append(len(seeds) + 1)
        assert run(methods=["mean"], seeds=seeds) == ["records/mean", "records/trees"]

    def supersede_and_prune():
        run(methods={"ft": None, "trees": {"iterations": generator.randrange(2, 9)}})
        earthadapt("prune", "--yes", TINY)

    steps = [
        run_another_seed,
        supersede_and_prune,
        lambda: earthadapt("snapshot"),
        lambda: git("restore", "data.dvc"),
        lambda: git("restore", "data.dvc"),
        lambda: dvc("pull"),
        lambda: dvc("pull", force=True),
        lambda: dvc("checkout"),
        lambda: dvc("add", "data"),
    ]
    checkpoints = files_in("data/checkpoints")
    for step in generator.sample(2 * steps, 2 * len(steps)):
        step()
        assert SHEET.read_text() == "my plots"
    assert run() == run(methods=["mean"], seeds=seeds) == []
    assert checkpoints.items() <= files_in("data/checkpoints").items()
    assert not cached_copy(hash_file(SHEET, "md5")).exists()


def test_the_next_command_brings_back_what_a_pull_took_and_says_so(trained):
    before = files_in("data")
    git("restore", "data.dvc")
    dvc("pull")
    assert not files_in("data/checkpoints")
    assert "brought back from its cache" in earthadapt("status", TINY)[1]
    assert files_in("data") == before
    dvc("pull")
    assert files_in("data") == before
    assert not earthadapt("status", TINY)[1]


def test_a_record_of_ones_own_is_not_lost_to_the_published_one(trained):
    record = next(r.path for run, r in plan_of().records.items() if run.method == "ft")
    published = hash_file(record)
    record.unlink()
    assert run() == ["records/ft"]
    own = hash_file(record)
    git("restore", "data.dvc")
    dvc("pull")
    assert hash_file(record) == published != own
    earthadapt("status", TINY)
    assert hash_file(record) == own


@pytest.mark.slow
def test_a_file_that_the_user_deletes_or_prunes_stays_deleted(trained):
    run(methods={"trees": {"iterations": 2}})
    pruned = earthadapt("prune", "--yes", TINY)[0].splitlines()[0]
    checkpoint = next(Path("data/checkpoints").rglob("*.safetensors"))
    checkpoint.unlink()
    SHEET.unlink()
    earthadapt("snapshot")
    git("restore", "data.dvc")
    dvc("pull")
    earthadapt("status", TINY)
    assert files_in("data/checkpoints")
    assert not any(map(os.path.exists, [pruned, checkpoint, SHEET]))


def test_all_comes_back_after_a_failed_checkout_has_deleted_the_whole_folder(trained):
    shutil.move("rasters/rain.tif", "data/raw")
    Project(Path.cwd()).edit("tiny.yaml", "rasters/rain.tif", "data/raw/rain.tif")
    earthadapt("status", TINY)
    before = files_in("data")
    # As a colleague leaves it who commits data.dvc and forgets to push.
    Path("data.dvc").write_text(f"outs:\n- {{md5: {'1' * 32}.dir, hash: md5, path: data}}\n")
    with pytest.raises(DvcException):
        dvc("checkout")
    assert not Path("data").exists()
    assert "Your own files in it are back" in earthadapt("status", TINY)[1]
    assert files_in("data") == before


def test_dvc_spares_a_users_file_in_a_clone_where_no_command_of_ours_has_run(clone):
    SHEET.parent.mkdir(parents=True)
    SHEET.write_text("my plots")
    with suppress(DvcException):
        dvc("checkout")
    earthadapt("snapshot")
    dvc("pull")
    assert SHEET.read_text() == "my plots"
    assert SHEET not in listed_files()
    assert git("status", "--porcelain") == ""


def test_moving_data_to_another_disk_brings_nothing_back(trained, tmp_path_factory):
    target = shutil.move("data", tmp_path_factory.mktemp("disk"))
    earthadapt("status", TINY, f"--config=machine={{data_folder: {target}}}")
    assert Path("data").is_symlink()
    assert SHEET.read_text() == "my plots"


def test_entries_that_dvc_add_forgot_are_listed_again(clone):
    dvc("pull", "data/splits")
    whole = dict(listed_files())
    dvc("add", "data")
    assert listed_files().keys() < whole.keys()
    earthadapt("status", TINY)
    assert listed_files() == whole


def test_a_folder_of_0_2_0_gets_its_files_back_and_stops_tracking_the_users(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    unpack(tmp_path, "0.2.0")
    Path("data/notes.txt").write_text("mine")
    dvc("add", "data")  # that release cached all of data/
    before = files_in("data/checkpoints")
    shutil.rmtree("data/checkpoints")
    earthadapt("status", TINY)
    assert files_in("data/checkpoints") == before
    assert Path("data/notes.txt") not in listed_files()


@pytest.mark.parametrize("after", [lambda: None, lambda: git("restore", "data.dvc")])
def test_a_plain_push_never_writes_into_the_published_record(trained, after):
    before = files_in("published")
    after()
    for _ in range(2):
        with suppress(DvcException):
            dvc("push")
        assert files_in("published") == before
        dvc("add", "data")


def test_publishing_leaves_other_files_in_its_folder(trained):
    Path("published/README.md").write_text("mine")
    earthadapt("publish", TINY)
    assert Path("published/README.md").exists()


@pytest.mark.slow
@pytest.mark.parametrize("original", ["has a link", "has a link, and is idle", "holds the folder"])
def test_prune_in_a_copy_spares_the_originals_files(tmp_path, monkeypatch, original):
    first, second = tmp_path / "first", tmp_path / "second"
    unpack(first, "0.2.0")
    shutil.rmtree(first / ".dvc")
    shared = first / "data"
    monkeypatch.chdir(first)
    finish("tiny.yaml")
    write_references(plan_of().grid, plan_of().data_files)
    shutil.rmtree("data/.claims", ignore_errors=True)  # as release 0.2.0 kept none
    if original != "holds the folder":
        Path("data").symlink_to(shared := shared.rename(tmp_path / "shared"))
    if original == "has a link":
        run()
    shutil.copytree(first, second, ignore=shutil.ignore_patterns("data"))
    monkeypatch.chdir(second)
    Path("data").symlink_to(shared)
    for iterations in (2, 3):
        run(methods={"trees": {"iterations": iterations}})
    printed, said = earthadapt("prune", "--yes", TINY, "--config=methods={trees: {iterations: 3}}")
    assert "Deleted 1 superseded" in printed
    assert "another project claims them" in said
    monkeypatch.chdir(first)
    assert not missing_artifacts(plan_of().report_inputs)
