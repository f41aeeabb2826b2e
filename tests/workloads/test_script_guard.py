"""The guard cannot be undone, so each test runs its script in a process of its own."""

import importlib.util
import multiprocessing
import os
import stat
import sys
import textwrap
import traceback
from pathlib import Path

import pytest


def snapshot(folder):
    found = {}
    for path in [folder, *folder.rglob("*")]:
        status = path.lstat()
        contents = path.read_bytes() if stat.S_ISREG(status.st_mode) else None
        found[path] = (status.st_mode, status.st_ino, status.st_nlink, status.st_mtime_ns, contents)
    return found


def run_script(source, before, project, guarded):
    from mlbench.workloads.script import guard

    os.chdir(project)
    os.environ |= {
        "TORCHINDUCTOR_CACHE_DIR": str(project.parent / "compiled"),
        "HF_HOME": str(project.parent / "hf"),
        "TORCH_HOME": str(project.parent / "torch"),
        "HF_HUB_OFFLINE": "1",
    }
    sys.argv = ["train.py"]
    names = {"__name__": "__main__", "StoppedWrite": guard.StoppedWrite}
    try:
        exec("import os, shutil, sys, pytest, torch\nfrom pathlib import Path", names)
        exec(textwrap.dedent(before), names)
        if guarded:
            guard.install()
        exec(textwrap.dedent(source), names)
    except BaseException:
        traceback.print_exc(file=sys.__stderr__)
        os._exit(1)


@pytest.fixture
def project(tmp_path):
    folder = tmp_path / "project"
    (folder / "runs/old").mkdir(parents=True)
    (folder / "runs/old/weights.pt").write_text("old weights")
    (folder / "last.pt").write_text("precious")
    (folder / "latest").symlink_to("runs/old")
    return folder


@pytest.fixture
def script(project):
    """Run a script, and by default check that the project is as it was."""
    # Not a fork of pytest, which may have used torch's threads.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["torch", "torch._dynamo", "pytest"])

    def run(source, before="", guarded=True):
        original = snapshot(project)
        process = context.Process(target=run_script, args=(source, before, project, guarded))
        process.start()
        process.join()
        assert process.exitcode == 0
        assert (snapshot(project) == original) == guarded

    return run


# Each also runs without the guard, which shows that its assertions are the disk's own behaviour.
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
    if name == "parquet" and importlib.util.find_spec("pyarrow") is None:
        pytest.skip("needs pyarrow")
    script(FILE_CALLS[name])
    script(FILE_CALLS[name], guarded=False)


def test_a_spawned_process_shares_the_overlay(script):
    script("""
        import multiprocessing
        context = multiprocessing.get_context("spawn")
        Path("new.pt").write_text("new")
        child = context.Process(target=shutil.move, args=("new.pt", "last.pt"))
        child.start()
        child.join()
        assert Path("last.pt").read_text() == "new"
    """)


def test_calls_that_go_around_the_overlay_are_stopped(script):
    script(
        """
        import io
        for call in [
            lambda: early_open("last.pt", "w"),
            lambda: io.FileIO("last.pt", "w"),
            lambda: early_remove("last.pt"),
            lambda: early_replace("last.pt", "other.pt"),
        ]:
            with pytest.raises(StoppedWrite, match="project/last.pt.*Turn that write off"):
                call()
        """,
        before="early_open, early_remove, early_replace = open, os.remove, os.replace",
    )


def test_a_file_too_large_to_copy_stops_the_script(script):
    script("""
        from mlbench.workloads.script.guard import overlay
        overlay.LARGEST_COPY = 4
        with pytest.raises(StoppedWrite, match="last.pt: a copy would take"):
            open("last.pt", "a")
    """)


def test_a_cache_keeps_downloads_and_loses_nothing(script, tmp_path):
    cache = tmp_path / "torch/hub/checkpoints"
    cache.mkdir(parents=True)
    (cache / "old.pth").write_text("old")
    script("""
        cache = Path(torch.hub.get_dir(), "checkpoints")
        torch.hub.download_url_to_file(Path("last.pt").resolve().as_uri(), cache / "new.pth")
        shutil.copy(cache / "new.pth", cache.parent)
        os.rename(cache, "moved")
        assert sorted(os.listdir("moved")) == ["new.pth", "old.pth"]
        model = Path(os.environ["HF_HOME"], "hub/models--a--b/blobs")
        model.mkdir(parents=True)
        (model / "weights").write_text("downloaded")
        Path(os.environ["HF_HOME"], "hub/mine.pt").write_text("a checkpoint")
    """)
    assert (cache / "old.pth").read_text() == "old"
    assert (cache.parent / "new.pth").read_text() == "precious"
    assert os.listdir(tmp_path / "hf/hub") == ["models--a--b"]
    assert (tmp_path / "hf/hub/models--a--b/blobs/weights").read_text() == "downloaded"


def test_transformers_trainer_rotates_and_pushes_nothing(script, project):
    for step in (1, 2):
        (project / f"out/checkpoint-{step}").mkdir(parents=True)
        (project / f"out/checkpoint-{step}/model.safetensors").write_text("precious")
    script("""
        import http.server, threading
        requests = []
        class Hub(http.server.BaseHTTPRequestHandler):
            def do_GET(self):
                requests.append(self.command)
                self.send_error(404)
            do_POST = do_PUT = do_DELETE = do_HEAD = do_GET
        hub = http.server.HTTPServer(("127.0.0.1", 0), Hub)
        threading.Thread(target=hub.serve_forever, daemon=True).start()
        os.environ["HF_ENDPOINT"] = f"http://127.0.0.1:{hub.server_port}"
        os.environ |= {"HF_HUB_OFFLINE": "0", "HF_HUB_DISABLE_TELEMETRY": "1", "HF_TOKEN": "none"}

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
        pytest.raises(StoppedWrite, huggingface_hub.delete_bucket, "me/bucket")
        assert requests == []
        pytest.raises(Exception, huggingface_hub.model_info, "me/model")
        assert "GET" in requests
    """)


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


def test_the_profilers_trace_reaches_the_results_folder(script, tmp_path):
    script(f"""
        from mlbench.worker.devices import open_device
        from mlbench.worker.timing import trace
        trace(lambda: torch.ones(2) + 1, open_device("cpu", 0), 1, "{tmp_path}/trace.json")
    """)
    assert "traceEvents" in Path(tmp_path, "trace.json").read_text()
