"""A throwaway clone of the project that holds the tiny study, driven as a user would."""

import ast
import inspect
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from tests.support import warm
from tests.support.tiny import write_tiny_study

REPOSITORY = Path(__file__).parents[2]
FIRST_FORMATS = REPOSITORY / "tests" / "formats" / "1"
COPIED = ("workflow", "config", "profiles", "envs")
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

    def with_own_code(self):
        """Give it a copy of the package, which then runs in its commands and can be edited."""
        ignore = shutil.ignore_patterns("__pycache__")
        shutil.copytree(REPOSITORY / "src", self.root / "src", ignore=ignore)
        return self

    @property
    def environment(self):
        if not (self.root / "src").exists():
            return dict(os.environ)
        folders = filter(
            None, [str(self.root / "src"), str(REPOSITORY), os.environ.get("PYTHONPATH")]
        )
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
        """Run `python -m name`, and return its output."""
        if not warm.can_run(name):
            return self.call(sys.executable, "-m", name, *arguments, status=status)
        exit_status, output = warm.run(name, [*map(str, arguments)], self.root, self.environment)
        assert exit_status == status, output
        return output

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
        _, _, *command = self.snakemake_command(*changes, options=options)
        return self.tool(*command, status=status)

    def pending(self, *changes):
        """How many jobs of each rule a run would start."""
        return jobs_in(self.run(*changes, options=["--dry-run"]))

    def edit(self, file, old, new):
        path = self.root / file
        assert old in path.read_text()
        path.write_text(path.read_text().replace(old, new))

    def edit_function(self, function, statement="_ = 1"):
        """In its own code, put a statement at the start of one of the package's functions."""
        path = self.root / "src" / f"{function.__module__.replace('.', '/')}.py"
        node = tree = ast.parse(path.read_text())
        for name in inspect.unwrap(function).__qualname__.split("."):
            node = next(child for child in node.body if getattr(child, "name", None) == name)
        node.body.insert(int(bool(ast.get_docstring(node))), ast.parse(statement).body[0])
        path.write_text(ast.unparse(tree))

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
