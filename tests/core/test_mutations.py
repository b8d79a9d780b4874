"""`make mutations` is too slow for the suite, but its snippets must keep up with the sources."""

import runpy

from processes import ROOT


def test_each_mutation_matches_its_source_exactly_once():
    mutations = runpy.run_path(str(ROOT / "tools" / "mutations.py"))["MUTATIONS"]
    matches = {
        name: (ROOT / "csrc" / file).read_text().count(snippet)
        for name, (file, snippet, _) in mutations.items()
    }
    assert len(matches) > 50
    assert {name: count for name, count in matches.items() if count != 1} == {}
