"""Each tier of the guard, for real: the script sees its writes, and the user does not."""

import contextlib
import os
import shutil
import socket
import stat
import sys
import textwrap
from pathlib import Path

import pytest
from conftest import slow, wait_for

from mlbench.core.command import Orders
from mlbench.launch import endings, runs
from mlbench.launch.keeper import Job
from mlbench.launch.scratch import Scratch

WITHOUT_ROOT = ["unshare", "--map-user=1000", "--map-group=1000"]
KERNEL_TIERS = ["overlay", "overlay without root"]
TIERS = [*KERNEL_TIERS, "confine"]


def snapshot(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        contents = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        found[path] = (status.st_mode, status.st_ino, status.st_nlink, status.st_mtime_ns, contents)
    return found


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "runs/old").mkdir(parents=True)
    (folder / "runs/old/weights.pt").write_text("old weights")
    (folder / "last.pt").write_text("precious")
    (folder / "latest").symlink_to("runs/old")
    return folder


@pytest.fixture(params=TIERS)
def tier(request):
    return request.param


@pytest.fixture
def script(project, tier, needs, monkeypatch):
    """Run a script's text in the tier, check that the project is as it was, and return the log."""
    guard, before_keeper = tier.split()[0], []
    monkeypatch.chdir(project)
    if tier == "overlay without root":
        if not shutil.which("unshare"):
            pytest.skip("no unshare")
        before_keeper += WITHOUT_ROOT
    usual = runs.python_command
    monkeypatch.setattr(runs, "python_command", lambda *call: [*before_keeper, *usual(*call)])
    needs(guard)

    def run(source, code=0, network=False):
        original, log = snapshot(project), project.parent / "log.txt"
        file = project.parent / "train.py"
        imports = "".join(f"import {name}\n" for name in ("pytest", "torch") if name in source)
        file.write_text(
            f"import os, shutil, sys\nfrom pathlib import Path\n{imports}{textwrap.dedent(source)}"
        )
        config = {"seed": 0, "workload": {"network": network}, "measure": {"timeout": 600}}
        config["rules"] = {}
        config["device"] = {"type": "cpu", "threads": None}
        with contextlib.closing(Scratch()) as space:
            one, shared = runs.Run(space), str(space.shared)
            argv, variables = [sys.executable, str(file)], [dict(os.environ)]
            job = Job(
                argv, str(project), variables, guard, network, str(one.layers), shared, str(log)
            )
            # No line is ever reached, so the agent lets the script run to its end.
            orders = Orders(
                config, str(project), guard, "no.py:1", False, shared, shared, None, None
            )
            one.start(job, orders, [])
            wait_for(lambda: one.exit_code() is not None)
            one.end()
        assert one.exit_code() == code, log.read_text()
        assert snapshot(project) == original
        return endings.Ending("train.py", log.read_text(), guard, config, True)

    run.before_keeper = before_keeper
    return run


FILE_CALLS = {
    "save then rename": """
        torch.save({"step": 7}, "last.pt.tmp")
        os.replace("last.pt.tmp", "last.pt")
        assert torch.load("last.pt") == torch.load("last.pt", mmap=True) == {"step": 7}
        assert sorted(os.listdir()) == ["last.pt", "latest", "runs"]
    """,
    "open": """
        with open("last.pt", "a") as file:
            assert file.name == "last.pt"
            file.write("!")
        with open("last.pt", "r+b") as file:
            file.write(b"P")
        assert Path("last.pt").read_text() == "Precious!"
        os.truncate("last.pt", 3)
        assert os.path.getsize(b"last.pt") == 3
        pytest.raises(FileExistsError, open, "runs/old/weights.pt", "x")
        pytest.raises(FileNotFoundError, open, "missing/file", "w")
        pytest.raises(FileNotFoundError, open, "missing", "r+")
        pytest.raises(IsADirectoryError, open, "runs", "w")
        Path("latest/weights.pt").write_text("new")
        assert Path("runs/old/weights.pt").read_text() == "new"
        with open(os.devnull, "w") as null, open("/dev/stderr", "a") as log:
            null.write("x"), log.write("")
    """,
    "folders": """
        import glob
        Path("runs/new/deep").mkdir(parents=True)
        shutil.copy2("last.pt", "runs/new/deep")
        shutil.copytree("runs/old", "runs/copy")
        shutil.move("runs/old", "runs/moved")
        found = sorted(glob.glob("runs/**/*.pt", recursive=True))
        assert found == ["runs/copy/weights.pt", "runs/moved/weights.pt", "runs/new/deep/last.pt"]
        assert sorted(map(str, Path("runs").rglob("*.pt"))) == found
        pytest.raises(OSError, os.rmdir, "runs")
        pytest.raises(OSError, os.rename, "runs/copy", "runs/moved")
        shutil.rmtree("runs")
        assert not os.path.exists("runs") and not os.path.exists("latest")
        os.makedirs("runs/old")
        assert os.listdir("runs/old") == []
    """,
    "links and modes": """
        os.link("last.pt", "hard.pt")
        Path("hard.pt").write_text("through a hard link")
        os.symlink("last.pt", "soft.pt")
        Path("soft.pt").write_text("through a soft link")
        assert Path("last.pt").read_text() == "through a soft link"
        assert os.readlink("soft.pt") == "last.pt"
        os.remove("latest")
        os.symlink("runs", "latest")
        assert os.listdir("latest") == ["old"]
        os.chmod("runs/old/weights.pt", 0o400)
        Path("runs/old/weights.pt").touch()
    """,
    "chdir": """
        start = os.getcwd()
        os.makedirs("outputs/today")
        os.chdir("outputs/today")
        assert os.getcwd() == f"{start}/outputs/today"
        assert Path("../../last.pt").read_text() == "precious"
        torch.save(1, "../../last.pt")
        torch.save(2, "here.pt")
        os.chdir(start)
        assert (torch.load("last.pt"), torch.load("outputs/today/here.pt")) == (1, 2)
    """,
    "temporary files": """
        import subprocess, tempfile
        with tempfile.NamedTemporaryFile(dir="runs") as file:
            assert os.path.exists(file.name)
        with tempfile.TemporaryDirectory(dir=".") as folder, tempfile.TemporaryFile(dir="."):
            Path(folder, "a").write_text("a")
        assert os.listdir("runs") == ["old"] and not os.path.exists(folder)
        with tempfile.NamedTemporaryFile("w", delete=False) as file:
            file.write("real")
        assert subprocess.check_output(["cat", file.name]) == b"real"
        os.symlink(os.path.abspath("runs/old/weights.pt"), file.name + ".link")
        Path(file.name + ".link").write_text("through the temp folder")
        os.remove(file.name + ".link")
        shutil.move(file.name, "last.pt")
        assert Path("last.pt").read_text() == "real"
    """,
    "libraries": """
        import fsspec, logging.handlers, numpy, sqlite3, tokenizers
        from safetensors.torch import load_file, save_file
        numpy.save("runs/a.npy", numpy.arange(3))
        assert numpy.load("runs/a.npy", mmap_mode="r").sum() == 3
        save_file({"a": torch.ones(2)}, "last.pt")
        assert load_file("last.pt")["a"].sum() == 2
        with fsspec.open("runs/old/weights.pt", "w") as file:
            file.write("fsspec")
        handler = logging.handlers.RotatingFileHandler("runs/old/weights.pt", backupCount=1)
        handler.doRollover()
        assert Path("runs/old/weights.pt.1").read_text() == "fsspec"
        sqlite3.connect("runs/log.db").execute("create table steps (loss)")
        reader = sqlite3.connect("file:runs/log.db?mode=ro", uri=True)
        assert reader.execute("select * from steps").fetchall() == []
        tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE())
        tokenizer.save("last.pt")
        assert tokenizers.Tokenizer.from_file("last.pt").get_vocab_size() == 0
        assert all(map(os.path.exists, tokenizer.model.save("runs")))
        torch.jit.trace(torch.nn.ReLU(), torch.ones(1)).save("last.pt")
        assert torch.jit.load("last.pt")(torch.ones(1)) == 1
    """,
    "parquet": """
        import pandas
        pandas.DataFrame({"loss": [3]}).to_parquet("last.pt")
        assert pandas.read_parquet("last.pt")["loss"].sum() == 3
        import pyarrow.parquet
        pyarrow.parquet.write_table(pyarrow.table({"loss": [4]}), "last.pt")
        assert pyarrow.parquet.read_table("last.pt").to_pydict() == {"loss": [4]}
    """,
    "loader workers": """
        def collate(batch):
            Path(f"runs/{batch[0]}.txt").write_text("from a worker")
            if batch[0] == 0:
                os.remove("last.pt")
            return torch.tensor(batch)
        loader = torch.utils.data.DataLoader(
            range(2), num_workers=2, collate_fn=collate, multiprocessing_context="fork"
        )
        assert sum(loader) == 1
        assert Path("runs/1.txt").read_text() == "from a worker" and not os.path.exists("last.pt")
    """,
}


@pytest.mark.parametrize("name", FILE_CALLS)
def test_a_script_sees_its_own_writes_and_the_user_does_not(script, name):
    script(FILE_CALLS[name])


def test_a_child_reads_what_the_script_has_just_written(script):
    script("""
        import subprocess
        Path("new.pt").write_text("new")
        moves = "import shutil; shutil.move('new.pt', 'last.pt')"
        subprocess.run([sys.executable, "-c", moves], env={}, check=True)
        assert subprocess.check_output(["cat", "last.pt"]) == b"new"
        assert Path("last.pt").read_text() == "new"
    """)


NATIVE_WRITES = [
    "echo lost > last.pt",
    "rm -r runs",
    "mv last.pt other.pt",
    "truncate -s 0 last.pt",
    "ln last.pt $TMPDIR/link && echo lost > $TMPDIR/link",
    "mkdir new",
]


@pytest.mark.parametrize("line", NATIVE_WRITES)
def test_another_program_changes_nothing(script, tier, line):
    line = line.replace("$TMPDIR", "${TMPDIR:-.}")
    is_refused = tier == "confine"
    ending = script(f"sys.exit(bool(os.system({line!r})))", code=int(is_refused))
    if is_refused and "ln" not in line:
        assert "refuses the writes of native libraries" in ending.failure(1).reason


def test_another_program_changes_no_mode_or_time(script):
    script("os.system('chmod 000 last.pt runs; touch -d 2001-01-01 last.pt')")


@pytest.mark.parametrize("tier", KERNEL_TIERS)
def test_a_native_library_reads_what_it_wrote_after_a_backup(script):
    script("""
        import pyarrow, pyarrow.feather
        os.rename("runs", "runs.old")
        os.replace("last.pt", "last.bak")
        pyarrow.feather.write_feather(pyarrow.table({"a": [7]}), "last.pt")
        assert pyarrow.feather.read_table("last.pt")["a"].to_pylist() == [7]
        assert Path("runs.old/old/weights.pt").read_text() == "old weights"
    """)


@pytest.mark.parametrize("tier", ["overlay"])
def test_a_project_with_a_mount_inside_it(script, project, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "x").write_text("data")
    mounts = f'mount --bind {data} {project}/runs/old && exec "$@"'
    script.before_keeper += ["unshare", "-rm", "sh", "-c", mounts, "sh"]
    script("""
        assert Path("runs/old/x").read_text() == "data"
        assert not os.system("echo new > last.pt && echo new > runs/old/x && mkdir out")
        assert Path("last.pt").read_text() == "new\\n"
    """)
    assert (data / "x").read_text() == "data"


def test_loaders_leave_nothing_in_shared_memory(script):
    ending = script(
        """
        torch.multiprocessing.set_sharing_strategy("file_system")
        kept = torch.ones(9).share_memory_()
        print(*Path("/dev/shm").glob(f"torch_{os.getpid()}_*"), flush=True)
        if os.fork():
            os._exit(3)
        import time; time.sleep(600)
    """,
        code=3,
    )
    assert (
        ending.printed.startswith("/dev/shm/torch_") and not Path(ending.printed.strip()).exists()
    )


@pytest.mark.parametrize("client", ["python", "bash"])
def test_a_store_is_out_of_reach_unless_the_network_is_asked_for(script, client):
    with socket.create_server(("127.0.0.1", 0)) as store:
        store.setblocking(False)
        port = store.getsockname()[1]
        source = {
            "python": f"import socket; socket.create_connection(('127.0.0.1', {port}))",
            "bash": f"sys.exit(bool(os.system('bash -c \"echo > /dev/tcp/127.0.0.1/{port}\"')))",
        }[client]
        assert "workload.network=true" in script(source, code=1).failure(1).reason
        with pytest.raises(BlockingIOError):
            store.accept()
        script(source, network=True)
        store.accept()[0].close()


def test_its_own_processes_can_reach_each_other(script):
    script("""
        import socket
        with socket.create_server(("127.0.0.1", 0)) as own:
            socket.create_connection(own.getsockname())
    """)


@pytest.mark.parametrize("tier", ["overlay", "confine"])
def test_transformers_trainer_rotates_and_pushes_nothing(script, project):
    for step in (1, 2):
        (project / f"out/checkpoint-{step}").mkdir(parents=True)
        (project / f"out/checkpoint-{step}/model.safetensors").write_text("precious")
    script("""
        import huggingface_hub
        from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments
        model = GPT2LMHeadModel(GPT2Config(vocab_size=8, n_embd=4, n_layer=1, n_head=1))
        arguments = TrainingArguments(
            "out", max_steps=4, save_steps=1, save_total_limit=1, use_cpu=True, push_to_hub=True
        )
        data = [{"input_ids": [1, 2], "labels": [1, 2]}] * 8
        trainer = Trainer(model, arguments, train_dataset=data)
        trainer.train()
        assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-4"]
        GPT2LMHeadModel.from_pretrained("out/checkpoint-4").push_to_hub("me/model")
        trainer.push_to_hub()
        huggingface_hub.upload_file(path_or_fileobj=b"", path_in_repo="a", repo_id="me/model")
    """)


@pytest.mark.parametrize("tier", ["overlay", slow("confine")])
def test_lightning_model_checkpoint(script, project):
    (project / "runs/last.ckpt").write_text("precious")
    script("""
        import lightning
        from lightning.pytorch.callbacks import ModelCheckpoint
        from lightning.pytorch.demos.boring_classes import BoringModel
        saver = ModelCheckpoint(
            "runs", every_n_train_steps=1, save_last=True, enable_version_counter=False
        )
        trainer = lightning.Trainer(
            max_steps=3, limit_val_batches=0, accelerator="cpu", callbacks=[saver]
        )
        trainer.fit(BoringModel())
        assert sorted(os.listdir("runs")) == ["epoch=0-step=3.ckpt", "last.ckpt", "old"]
        assert torch.load("runs/last.ckpt", weights_only=False)["global_step"] == 3
        assert os.listdir("lightning_logs") == ["version_0"]
    """)


def test_hydra_output_folder(script):
    script("""
        import hydra, logging
        sys.argv.append("hydra.job.chdir=true")
        @hydra.main(version_base=None)
        def main(config):
            logging.getLogger().info("training")
            torch.save(1, "model.pt")
        main()
        [folder] = Path("outputs").glob("*/*")
        assert torch.load(folder / "model.pt") == 1 and (folder / ".hydra/config.yaml").exists()
        assert "training" in next(folder.glob("*.log")).read_text()
    """)


def test_a_tracker_is_off_even_when_the_script_asks_for_it(script, tmp_path):
    (tmp_path / "wandb.py").write_text("def init(mode=None, project=None): return mode, project")
    script(f"""
        sys.path.insert(0, {str(tmp_path)!r})
        from wandb import init
        assert init(mode="online", project="mine") == ("disabled", "mine")
    """)
