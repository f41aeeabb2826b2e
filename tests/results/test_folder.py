"""A sweep changes only the files that mlbench wrote."""

import contextlib
import errno
import os
import tempfile
from contextlib import ExitStack

import pytest

from mlbench.core.errors import UserError
from mlbench.core.protocol import DescribeClass, Failure, RunProbe
from mlbench.launch.scratch import Scratch
from mlbench.results.folder import open_folder, write_text

OTHERS = {
    "trial1/result.json": '{"accuracy": 0.9}',
    "trial2/result.json": '{"step": 1}\n{"step": 2}\n',
    "trial3/result.json": '{"format_version": 7}',
    ".lock": "held",
    "log.txt": "mine",
}


def plant(folder, files):
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def listing(folder):
    return {str(p.relative_to(folder)): p.read_text() for p in folder.rglob("*") if p.is_file()}


def refuse(worker, command):
    if isinstance(command, DescribeClass):
        raise Failure("error", "no such class", bad_input=True)


def test_another_tools_files_are_left_alone(simulate, tmp_path):
    plant(tmp_path / "out", OTHERS)
    for _ in range(2):
        assert simulate().answered
        assert OTHERS.items() <= listing(tmp_path / "out").items()


@pytest.mark.parametrize("name", ["summary.csv", "report.html", "sweep.json"])
def test_a_clash_with_a_users_file_is_refused(simulate, tmp_path, name):
    plant(tmp_path / "out", OTHERS | {name: "mine"})
    with pytest.raises(UserError, match=name):
        simulate()
    assert listing(tmp_path / "out") == OTHERS | {name: "mine"}


def test_a_refused_command_leaves_each_folder_as_it_was(simulate, fake, tmp_path):
    plant(tmp_path / "theirs", OTHERS)
    simulate(output="ours").results[0].path.write_text("damaged")
    before = listing(tmp_path)
    fake.before = refuse
    for output in ("theirs", "ours", "new"):
        with pytest.raises(UserError, match="no such class"):
            simulate("seed=1", output=output)
    assert listing(tmp_path) == before and not (tmp_path / "new").exists()


def test_an_unplanned_row_goes_without_the_users_files_beside_it(simulate, fake):
    def interrupt(worker, command):
        if isinstance(command, RunProbe):
            raise KeyboardInterrupt

    fake.before = interrupt
    annotated, bare = (result.path.parent for result in simulate("+sweep.ms=1,2").results)
    (annotated / "notes.txt").write_text("mine")
    fake.heal()
    simulate("+sweep.ms=3")
    assert listing(annotated) == {"notes.txt": "mine"} and not bare.exists()


def test_a_sweep_in_a_subfolder_is_not_taken_for_this_one(simulate, fake):
    simulate()
    fake.step_ms = lambda worker: 99
    simulate(output="out/later")
    assert simulate().results[0].values["step_ms"] == 10


def test_sweeps_of_one_second_get_a_folder_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with ExitStack() as stack:
        paths = {stack.enter_context(open_folder(None, [], "sweep")).path for _ in range(5)}
    assert len(paths) == 5 and {path.parent for path in paths} == {tmp_path / "outputs"}


def test_a_second_writer_is_refused(simulate, tmp_path):
    with (
        open_folder(tmp_path / "out", [], "sweep"),
        pytest.raises(UserError, match="Another sweep"),
    ):
        simulate()


def test_a_second_sweep_on_one_device_says_so(simulate, tmp_path, monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert "Another mlbench sweep" not in simulate().said
    with contextlib.closing(Scratch()) as other:
        (other.shared / "uses-cpu").touch()
        outcome = simulate(output="second")
    assert "Another mlbench sweep" in outcome.said and outcome.answered


def test_a_full_disk_leaves_the_old_file_and_no_half_of_a_new_one(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_text(tmp_path / "result.json", "old")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UserError, match="No space left"):
        write_text(tmp_path / "result.json", "new")
    assert listing(tmp_path) == {"result.json": "old"}


def test_a_folder_that_cannot_be_written_is_refused_early(simulate, fake, tmp_path):
    (tmp_path / "file").touch()
    with pytest.raises(UserError, match="Cannot write"):
        simulate(output="file/out")
    assert not fake.workers
