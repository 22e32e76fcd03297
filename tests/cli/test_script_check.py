"""What `regroup restart` refuses before it stops any rank."""

import zipapp

import pytest

from regroup.cli.script_check import objection

GOOD, BAD = "raise SystemExit('never run')\n", "x = 1\ndef broken(:\n"
PACKAGE = {"pkg/__init__.py": GOOD}


@pytest.mark.parametrize(
    ("mode", "target", "files", "said"),
    [
        ("script", "t.py", {"t.py": GOOD}, ""),
        ("script", "t.py", {}, "t.py cannot be read (No such file"),
        ("script", "t.py", {"t.py": BAD}, "t.py, line 2, does not compile"),
        ("run-path", "t.py", {"t.py": "return\n"}, "'return' outside function"),
        ("script", "t.py", {"t.py": "x = 1\0"}, "does not compile"),
        ("script", "s/t.py", {"s/t.py": "import os, a", "s/a.py": BAD}, "s/a.py, line 2"),
        ("script", "t.py", {"t.py": "import a", "a.py": "import b", "b.py": "import a"}, ""),
        ("script", "t.py", {"t.py": "from a.b import c", "a/b/c.py": BAD}, "a/b/c.py, line 2"),
        ("script", "t.py", {"t.py": "if 0:\n import a", "a.py": BAD, "unused.py": BAD}, ""),
        ("script", "app", {"app/__main__.py": BAD}, "app/__main__.py, line 2"),
        ("module", "t", {"t.py": GOOD}, ""),
        ("module", "json.tool", {"json/notes.txt": ""}, ""),
        ("module", "gone_module", {}, "there is no module gone_module"),
        ("module", "pkg", PACKAGE, "there is no module pkg.__main__"),
        ("module", "pkg", {**PACKAGE, "pkg/__main__.py": BAD}, "pkg/__main__.py, line 2"),
        ("module", "pkg.t", {**PACKAGE, "pkg/t.py": GOOD}, ""),
        ("module", "pkg.t", {"pkg/t.py": "from .a import x", "pkg/a.py": BAD}, "pkg/a.py, line 2"),
        ("module", "p.q.t", {"p/q/t.py": "from .. import a", "p/a.py": BAD}, "p/a.py, line 2"),
        ("program", "./go.sh", {"go.sh": ""}, "go.sh is missing or not executable"),
        ("program", "on-the-jobs-path", {}, ""),
    ],
)
def test_a_script_that_cannot_start_is_refused(tmp_path, mode, target, files, said):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    found = objection(target, mode, str(tmp_path))
    assert said in found and bool(found) == bool(said)


def test_a_zip_file_is_not_taken_for_source(tmp_path):
    (tmp_path / "app").mkdir()
    (tmp_path / "app/__main__.py").write_text(GOOD)
    zipapp.create_archive(tmp_path / "app", tmp_path / "app.pyz")
    assert objection("app.pyz", "script", str(tmp_path)) == ""
