"""`make mutations` needs a build of its own, but its table must keep up with the sources."""

import runpy

from processes import ROOT

MUTATIONS = runpy.run_path(str(ROOT / "tools" / "mutation_table.py"))["MUTATIONS"]


def test_each_mutation_matches_its_source_exactly_once():
    matches = {m.name: (ROOT / "csrc" / m.source).read_text().count(m.old) for m in MUTATIONS}
    assert len(matches) > 50
    assert {name: count for name, count in matches.items() if count != 1} == {}


def test_each_mutation_names_a_file_of_tests():
    files = {path.name for path in ROOT.glob("tests/*/test_*.py")}
    assert {f"test_{m.tests}.py" for m in MUTATIONS} <= files
