"""`report` reads and changes only what mlbench wrote."""

import pytest
from report_support import point, record_file, save

import mlbench
from mlbench.cli.report import main
from mlbench.core.errors import UserError
from mlbench.report import page

GATE = ["--max-ratio", "1.05"]
FOREIGN = ['{"accuracy": 0.9}', "[]", '{"a": 1}\n{"a": 2}\n', "", '{"format_version": 7}']


@pytest.fixture(autouse=True)
def no_plots(monkeypatch):
    """They take most of a page's time, and have their own tests."""
    monkeypatch.setattr(page, "_CHARTS", {})


@pytest.fixture
def sweep(tmp_path):
    return save(tmp_path / "sweep", point({"v": "old"}), point({"v": "new"}))


@pytest.fixture
def bare(sweep):
    """Records with no manifest."""
    (sweep / "sweep.json").unlink()
    return sweep


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def assert_refused(folder, *arguments):
    before = contents(folder)
    with pytest.raises(UserError, match="--output"):
        main(list(map(str, arguments)))
    assert contents(folder) == before


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("text", FOREIGN)
def test_a_search_passes_over_another_tools_files(sweep, tmp_path, capsys, text):
    for path in (sweep / "trial/result.json", tmp_path / "other/sweep.json"):
        path.parent.mkdir()
        path.write_text(text)
    assert len(mlbench.load(tmp_path)) == 2
    assert main([str(tmp_path), *GATE]) == 0
    assert capsys.readouterr().err == ""


def test_another_tools_file_given_by_name_is_bad_input(sweep, tmp_path):
    (foreign := tmp_path / "result.json").write_text(FOREIGN[0])
    for arguments in ([foreign], [foreign, *GATE], [sweep, foreign, *GATE]):
        with pytest.raises(UserError, match="not an mlbench record"):
            main(list(map(str, arguments)))


def test_a_folder_of_only_another_tools_files_is_bad_input(tmp_path):
    for name in ("result.json", "sweep.json"):
        (tmp_path / name).write_text(FOREIGN[0])
    with pytest.raises(UserError, match="Give a folder that a sweep wrote"):
        main([str(tmp_path), *GATE])


def test_a_record_that_was_moved_and_cut_short_is_still_ours(sweep, capsys):
    text = record_file(sweep, 1).read_text()
    (sweep / "moved").mkdir()
    (sweep / "moved/result.json").write_text(text[: len(text) // 2])
    assert main([str(sweep), *GATE]) == 3
    assert "moved/result.json is damaged" in capsys.readouterr().out


def test_the_summaries_beside_our_manifest_are_rewritten(sweep):
    for name in ("report.html", "summary.csv"):
        (sweep / name).write_text("stale")
    assert main([str(sweep)]) == 0
    assert "v=new" in (sweep / "report.html").read_text(encoding="utf-8")
    assert (sweep / "summary.csv").read_text().startswith("workload,")


@pytest.mark.parametrize("name", ["report.html", "summary.csv"])
def test_without_our_manifest_a_users_file_is_refused(bare, name):
    (bare / name).write_text("<!DOCTYPE html>\n<title>mlbench: my notes</title>")
    assert_refused(bare, bare)
    (bare / "sweep.json").write_text(FOREIGN[0])
    assert_refused(bare, bare)
    (bare / name).unlink()
    (bare / name).symlink_to("absent")
    assert_refused(bare, bare)


def test_without_our_manifest_our_own_summaries_are_rewritten_until_edited(bare):
    assert main([str(bare)]) == main([str(bare)]) == 0
    with (bare / "summary.csv").open("a") as file:
        file.write("my own row\n")
    assert_refused(bare, bare)


def test_the_combined_page_replaces_only_a_page_of_ours(sweep, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    combined = tmp_path / "mlbench-report.html"
    assert main([str(record_file(sweep, 0))]) == main([str(record_file(sweep, 1))]) == 0
    assert "v=new" in combined.read_text(encoding="utf-8")
    combined.write_text("mine")
    assert_refused(tmp_path, record_file(sweep, 1))


@pytest.mark.parametrize("name", ["report.html", "summary.csv", "trial/result.json"])
def test_output_may_overwrite_a_users_file(sweep, tmp_path, name):
    (tmp_path / "trial").mkdir()
    (tmp_path / "trial/result.json").write_text(FOREIGN[0])
    (tmp_path / name).write_text("mine")
    assert main([str(sweep), "--output", str(tmp_path / name)]) == 0
    assert "baseline" in (tmp_path / name).read_text(encoding="utf-8")
