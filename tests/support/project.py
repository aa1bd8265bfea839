"""A throwaway clone of the project that holds the tiny study, driven as a user would."""

import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support.tiny import write_tiny_study

REPOSITORY = Path(__file__).parents[2]
FIRST_FORMATS = REPOSITORY / "tests" / "formats" / "1"
COPIED = ("src", "workflow", "config", "profiles", "envs")
COPIED_FILES = (
    "Snakefile",
    ".gitignore",
    ".gitattributes",
    ".dvc/config",
    ".dvc/.gitignore",
)
GIT = (
    "git",
    "-c",
    "user.name=test",
    "-c",
    "user.email=test@example.org",
    "-c",
    "commit.gpgsign=false",
)


def jobs_in(output):
    """How many jobs of each rule Snakemake announced."""
    table = re.findall(r"^(\w+) +(\d+)$", output, re.M)
    return {rule: int(count) for rule, count in table if rule not in ("all", "total")}


def without_manifests(files):
    return {file for file in files if not re.match(r"data/(.*\.\w+\.json$|\.)", file)}


@dataclass(frozen=True)
class Project:
    root: Path

    @classmethod
    def create(cls, root):
        for folder in COPIED:
            ignore = shutil.ignore_patterns("__pycache__")
            shutil.copytree(REPOSITORY / folder, root / folder, ignore=ignore)
        (root / ".dvc").mkdir()
        for file in COPIED_FILES:
            shutil.copy(REPOSITORY / file, root / file)
        write_tiny_study(root)
        project = cls(root)
        project.call(*GIT, "init", "--quiet")
        project.commit()
        return project

    def copy(self, root):
        return Project(shutil.copytree(self.root, root))

    def clone(self, root):
        self.call(*GIT, "clone", "--quiet", ".", root)
        return Project(root)

    def commit(self):
        self.call(*GIT, "add", "--all")
        self.call(*GIT, "commit", "--quiet", "--message", "state")

    @property
    def environment(self):
        # Its own copy of the code runs, so that tests can edit it.
        folders = filter(None, [str(self.root / "src"), os.environ.get("PYTHONPATH")])
        return os.environ | {"PYTHONPATH": os.pathsep.join(folders)}

    def call(self, *command, status=0):
        result = subprocess.run(
            list(map(str, command)),
            cwd=self.root,
            env=self.environment,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=900,
        )
        assert result.returncode == status, result.stdout
        return result.stdout

    def tool(self, name, *arguments, status=0):
        return self.call(sys.executable, "-m", name, *arguments, status=status)

    def earthadapt(self, command, *arguments, status=0):
        return self.tool(
            "earthadapt", command, "--config=study=tiny.yaml", *arguments, status=status
        )

    def snakemake_command(self, *changes, options=()):
        return [
            sys.executable,
            "-m",
            "snakemake",
            *options,
            "--cores=2",
            "--config",
            "study=tiny.yaml",
            *changes,
        ]

    def run(self, *changes, options=(), status=0):
        return self.call(*self.snakemake_command(*changes, options=options), status=status)

    def pending(self, *changes):
        """How many jobs of each rule a run would start."""
        return jobs_in(self.run(*changes, options=["--dry-run"]))

    def edit(self, file, old, new):
        path = self.root / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def files(self, folder="data"):
        """Without manifests and hidden files, as is `tracked`."""
        paths = (path for path in (self.root / folder).rglob("*") if path.is_file())
        return without_manifests(path.relative_to(self.root).as_posix() for path in paths)

    def tracked(self):
        listing = self.tool("dvc", "list", "--recursive", "--dvc-only", ".")
        return without_manifests(line for line in listing.splitlines() if line.startswith("data/"))

    def read(self, file):
        return (self.root / file).read_bytes()


def first_block(page, language):
    return re.search(rf"```{language}\n(.*?)```", (REPOSITORY / page).read_text(), re.S)[1]
