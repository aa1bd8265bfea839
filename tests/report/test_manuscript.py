"""Any name reaches the page, the figures and the manuscript."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest

from earthadapt.methods.registry import METHOD_KINDS
from earthadapt.report import latex
from earthadapt.report.items import Table
from earthadapt.report.latex import escape
from earthadapt.report.tables.paper import manuscript_results
from tests.support.chosen_scores import content_of, write_records
from tests.support.project import REPOSITORY
from tests.support.tiny import OTHER_TASKS, plan_of

needs_tex = pytest.mark.skipif(not shutil.which("pdflatex"), reason="needs pdflatex")
NAMES = {
    "mean_height": "pH ≤ 5, Лес и ёж, άλφα Ω, 森林 🌲",
    "cnn": r'*[1] "a" $\frac{ & 5% #_^~ <b>',
    "jt": "“Łąka” São Tomé ```''' $x$",
}
TEXT = r"<script>50% & $\undefined$ {{ 7 * 7 }}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (r"a_b 5% \x{$}&#", r"a\_b 5\% {\textbackslash}x\{\$\}\&\#"),
        ("≤ 5 µm²", r"\ensuremath{\leq} 5 {\textmu}m\textsuperscript{2}"),
        ("Sa\u0303o λΣ", r"S\~ao \ensuremath{\lambda}\ensuremath{\Sigma}"),
        ("--x", "-{}-x"),
        ("Лес 森林", "Les SenLin"),
    ],
)
def test_text_stays_readable_or_is_transliterated(text, expected):
    assert escape(text) == expected


@pytest.fixture(scope="module")
def escaped():
    """The LaTeX of each character of Unicode's first two planes."""
    return {character: escape(character) for character in map(chr, range(0x20000))}


@pytest.mark.slow
def test_every_character_becomes_ascii(escaped):
    assert "".join(escaped.values()).isascii()


@needs_tex
@pytest.mark.slow
def test_every_character_compiles_and_is_in_its_font(tmp_path, escaped):
    shown = list({tex: c for c, tex in escaped.items() if c.isascii() or "\\" in tex}.values())
    lines = ["".join(shown[start : start + 100]) for start in range(0, len(shown), 100)]
    rows = [[text] for text in ("[1]", "*", *lines)]
    table = Table([("", "a long heading [in] *several lines")], rows, 1, " ".join(NAMES.values()))
    (tmp_path / "all.tex").write_text(
        r"\documentclass{article}\usepackage{booktabs,graphicx}\begin{document}\listoftables"
        + latex.render(table, "all")
        + r"\end{document}"
    )
    for _ in range(2):  # the second reads the caption back
        command = ["pdflatex", "-interaction=nonstopmode", "-halt-on-error", "all"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, check=False)
        assert done.returncode == 0, done.stdout[-1000:]
    assert b"Missing character" not in (tmp_path / "all.log").read_bytes()


def test_the_manuscript_has_a_definition_for_each_kind_of_method():
    text = (REPOSITORY / "paper/manuscript.tex").read_text()
    assert set(re.findall(r"^\\method{(.*?)}", text, re.M)) == {*METHOD_KINDS, "plug-in"}


def test_only_the_studys_methods_are_defined_under_their_own_names(tiny):
    Path("mine.py").write_text("def adapt(encoder, head, decoder, inputs, targets, word=''): ...")
    methods = {
        "ft": {"kind": "lp"},
        "no_rain": {"kind": "ttt_geo", "without": "rain"},
        "own": {"kind": "mine:adapt", "starts_from": "ft", "options": {"word": "private"}},
    }
    tasks = {"height": None, "mean_height": OTHER_TASKS["mean_height"]}
    plan = plan_of(tasks=tasks, methods=methods, report={"names": {"jt": "Base"}})
    results = dict(manuscript_results(content_of(write_records(plan, lambda run, split: 0.5))))
    assert {key[5:]: names for key, names in results.items() if key.startswith("kind/")} == {
        "mean": "Mean label",
        "trees": "Boosted trees",
        "lp": "ft",
        "jt": "Base",
        "ttt_geo": "Test-time training, geographic batches; no rain",
        "plug-in": "own",
    }
    assert results["variants"] == (
        'no rain has without: ["rain"]. own runs the code mine:adapt and starts from ft.'
    )


@pytest.mark.slow
@pytest.mark.parametrize("hold_out", ["Africa", "none"])
def test_a_study_of_strange_names_is_reported_and_compiles(tiny, hold_out):
    name = "лес_森"
    task = OTHER_TASKS["mean_height"] | {"description": TEXT}
    task["label"] = task["label"] | {"credit": TEXT}
    plan = plan_of(
        name=name,
        description=f"Made-up data. {TEXT}",
        tasks={"height": None, "mean_height": task},
        splits={"hold_out": hold_out},
        report={"names": NAMES},
    )
    content_of(write_records(plan, lambda run, split: 0.5), draw=True)
    assert Path(f"results/{name}/summary.txt").read_text("utf-8").startswith(f"With {NAMES['jt']},")
    page = Path(f"results/{name}/report.html").read_text("utf-8")
    assert f"{NAMES['mean_height']}: <code>mean_height</code>" in page
    assert "~ <b>" not in page
    assert "<script>" not in page
    assert page.count(r"&lt;script&gt;50% &amp; $\undefined$ {{ 7") == 3
    assert "n = 1 is too small to reach 0.05" in page
    assert "n = 1 is too small to reach 0.05" in Path(f"paper/{name}/tables/tests.tex").read_text()
    offsets = [page.index(text) for text in ("<h2>Findings", "Made-up data.", "<nav>", "too small")]
    assert offsets == sorted(offsets)
    assert set(re.findall('href="#([^"]*)', page)) <= set(re.findall(' id="([^"]*)', page))
    if not shutil.which("pdflatex"):
        pytest.skip("needs pdflatex")
    for file in ("Makefile", "paper/manuscript.tex", "paper/studyresults.sty"):
        shutil.copy(REPOSITORY / file, file)
    done = subprocess.run(["make", "manuscript", f"STUDY={name}"], capture_output=True, check=False)
    assert done.returncode == 0, done.stdout[-1000:]
    assert Path(f"paper/{name}/manuscript.pdf").exists()
