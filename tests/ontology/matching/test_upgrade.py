"""What the first release has stored keeps its scores, and only its wrong objects are mended."""

import json
import shutil
import tarfile

import pytest
from keep_store import KEPT, scores
from people import groups


@pytest.fixture
def released(scratch):
    with tarfile.open(KEPT / "1c22f2b-matching.tar.xz") as files:
        files.extractall(scratch.root, filter="data")
    return json.loads((scratch.root / "expected.json").read_text())


def test_only_torn_objects_are_rebuilt_and_their_merges_are_logged_as_corrections(scratch, released):
    assert sorted(groups(scratch, "Torn").values()) == ["a1 b1", "a2", "b2"]
    build = scratch.build()
    assert build.having("built") == {"objects.Torn"}
    assert "an earlier release of FORGE grouped some matching records wrongly" in build["objects.Torn"].reason
    assert sorted(groups(scratch, "Torn").values()) == ["a1 a2 b1", "b2"]
    latest = "SELECT event, method FROM forge.merges QUALIFY happened_at = max(happened_at) OVER ()"
    assert scratch.rows(latest) == [("merge", "correction")]
    assert scratch.status() == {}


@pytest.mark.slow
def test_stored_models_and_files_of_weights_keep_their_scores_until_trained_again(scratch, released):
    def all_scores():
        return {name: scores(scratch, name) for name in released["scores"]}

    assert all_scores() == released["scores"]
    assert scratch.project.verify("Stored", "Filed").ok
    scratch.edit("many.csv", "\nt0,", "\nnew,Eva Lind,,,,\nt0,")
    assert scratch.build()["objects.Stored"].mode == "incremental"
    assert scratch.project.verify().ok
    scratch.build(full=True)
    assert all_scores() == released["scores"]

    scratch.project.train_match("Stored")
    scratch.build()
    assert scores(scratch, "Stored")[0][2][0]["level"] == "nickname"
    # A fresh clone has only the file.
    shutil.rmtree(scratch.root / ".forge")
    scratch.edit("many.csv", "\nnew,Eva Lind,,,,", "").build()
    assert scores(scratch, "Filed") == released["scores"]["Filed"]
