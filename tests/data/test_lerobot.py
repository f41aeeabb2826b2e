"""The coded datasets' frames show their own episode and frame number, so every read is checked."""

import io
import json
import random
import shutil
from fractions import Fraction
from pathlib import Path

import av
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from places import FIXTURES, SHARED

from mlbench.core.errors import UserError
from mlbench.data.lerobot import Dataset

CODED = FIXTURES / "lerobot"
GR00T = SHARED / "data/lerobot/gr00t_picknplace_v20"
FRONT, WRIST = "observation.images.front", "observation.images.wrist"
LENGTHS = {"coded_v21": [24, 17, 31], "coded_v30": [24, 17, 31, 20], "coded_v30_images": [9, 12]}
EPISODES = "meta/episodes/chunk-000/file-000.parquet"
V2_ROWS = "data/chunk-000/episode_000001.parquet"
V2_VIDEO = f"videos/chunk-000/{FRONT}/episode_000001.mp4"
V3_ROWS = "data/chunk-000/file-000.parquet"
V3_VIDEO = f"videos/{FRONT}/chunk-000/file-000.mp4"
START, END = f"videos/{FRONT}/from_timestamp", f"videos/{FRONT}/to_timestamp"


def code(image):
    _, _, height, width = image.shape
    cells = image[0].mean(0)[[height // 6, height // 2], width // 16 :: width // 8] > 0.5
    return tuple(int("".join(str(int(bit)) for bit in row), 2) for row in cells)


def picture(episode, frame):
    bits = np.unpackbits(np.array([[episode], [frame], [0]], np.uint8), axis=1) * np.uint8(255)
    return np.kron(bits[..., None], np.ones((16, 8, 3), np.uint8))


def write_h264(path, codes, ticks=None, params="keyint=40:scenecut=0:bframes=3:b-adapt=0"):
    """B-frames and distant keyframes. `ticks` are the frames' times in hundredths of a frame."""
    with av.open(path, "w") as container:
        stream = container.add_stream("libx264", rate=30, options={"x264-params": params})
        stream.width, stream.height = 64, 48
        stream.codec_context.time_base = Fraction(1, 3000)
        for number, pair in enumerate(codes):
            frame = av.VideoFrame.from_ndarray(picture(*pair))
            frame.pts, frame.time_base = (
                (ticks[number] if ticks else 100 * number),
                Fraction(1, 3000),
            )
            packets = stream.encode(frame) + (stream.encode() if number == len(codes) - 1 else [])
            for packet in packets:
                packet.duration = 100
                container.mux(packet)


def codes_of(lengths):
    return [(episode, frame) for episode, n in enumerate(lengths) for frame in range(n)]


def check(dataset, episode, frames=None):
    for frame in frames or (0, 1, dataset.length(episode) - 1):
        observation = dataset.observation(episode, frame)
        assert observation["observation.state"][0, :2].tolist() == [episode, frame]
        assert {code(observation[camera]) for camera in dataset.cameras} == {(episode, frame)}


def edit_table(path, change):
    pq.write_table(change(pq.read_table(path)), path)


def edit_columns(path, columns):
    def change(table):
        for name, values in columns.items():
            table = table.drop_columns(name).append_column(name, pa.array(values))
        return table

    edit_table(path, change)


def edit_text(path, old, new):
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new))


@pytest.fixture
def v2(tmp_path):
    return shutil.copytree(CODED / "coded_v21", tmp_path / "my [v2] set")


@pytest.fixture
def v3(tmp_path):
    return shutil.copytree(CODED / "coded_v30", tmp_path / "v3")


@pytest.fixture
def images(tmp_path):
    return shutil.copytree(CODED / "coded_v30_images", tmp_path / "images")


@pytest.mark.parametrize("name", LENGTHS)
def test_every_frame_is_its_own(name):
    dataset = Dataset(CODED / name)
    assert dataset.cameras == ([FRONT] if "images" in name else [FRONT, WRIST])
    for episode, length in enumerate(LENGTHS[name]):
        assert dataset.length(episode) == length
        check(dataset, episode, range(length))
        observation = dataset.observation(episode, 0)
        assert observation["task"] == [["Stack the blocks", "Open the drawer"][episode % 2]]
        assert observation["observation.state"].shape == (1, 7)
        for channel, camera in enumerate(dataset.cameras):
            image = observation[camera]
            assert image.dtype == torch.float32 and image.min() >= 0 and image.max() <= 1
            assert image[0, :, -4, 8].argmax() == channel
    assert dataset.notes == []


@pytest.mark.skipif(not GR00T.exists(), reason="the public GR00T sample is not here")
def test_gr00t_seeks_to_the_frames_that_plain_decoding_gives():
    dataset, camera = Dataset(GR00T), "observation.images.ego_view"
    assert dataset.cameras == [camera] and "egoview" in dataset.notes[0]
    with av.open(GR00T / f"videos/chunk-000/{camera}/episode_000004.mp4") as container:
        frames = [frame.to_ndarray(format="rgb24") for frame in container.decode(video=0)]
    assert dataset.length(4) == len(frames) == 328
    for frame in (0, 1, 2, 249, 250, 251, 327):
        observation = dataset.observation(4, frame)
        assert np.array_equal(
            (observation[camera][0] * 255).round().permute(1, 2, 0), frames[frame]
        )
    assert observation["observation.state"].dtype == torch.float32
    assert observation["task"] == ["pick the cupcake from the counter and place it in the plate"]


@pytest.mark.parametrize("name", LENGTHS)
def test_an_episode_needs_only_its_files_and_leaves_them_alone(name, tmp_path):
    for path in Dataset(CODED / name).files(1):
        copy = tmp_path / path.relative_to(CODED / name)
        copy.parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(path, copy)
    before = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")}
    dataset = Dataset(tmp_path)
    check(dataset, 1)
    assert dataset.notes == []
    assert len(dataset.files(1)) == 4 + 2 * ("images" not in name)
    assert {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*")} == before


def test_only_the_episodes_row_groups_are_read(images):
    groups = pq.ParquetFile(images / V3_ROWS).metadata.row_group(0)
    end = max(groups.column(i).data_page_offset for i in range(groups.num_columns))
    content = (images / V3_ROWS).read_bytes()
    (images / V3_ROWS).write_bytes(content[:4] + bytes(end) + content[4 + end :])
    check(Dataset(images), 1)
    with pytest.raises(UserError, match="damaged"):
        Dataset(images).observation(0, 0)


def test_a_late_frame_is_reached_without_decoding_from_the_start(v3):
    write_h264(v3 / V3_VIDEO, codes_of([24, 17, 31]), params="keyint=10:scenecut=0:bframes=0")
    content = bytearray((v3 / V3_VIDEO).read_bytes())
    with av.open(v3 / V3_VIDEO) as container:
        for packet in list(container.demux(video=0))[20:40]:
            content[packet.pos : packet.pos + packet.size] = b"\xff" * packet.size
    (v3 / V3_VIDEO).write_bytes(content)
    check(Dataset(v3), 2)
    with pytest.raises(UserError, match="damaged"):
        Dataset(v3).observation(1, 5)


@pytest.mark.parametrize("open_gop", [0, 1])
def test_h264_with_b_frames(v3, open_gop):
    params = f"keyint=10:scenecut=0:bframes=3:b-adapt=0:open-gop={open_gop}"
    write_h264(v3 / V3_VIDEO, codes_of([24, 17, 31]), params=params)
    check(Dataset(v3), 2, range(31))


@pytest.mark.parametrize("drift", [-1, 0.6, 1, 2.2])
def test_drifted_times_are_overruled_by_counting(v3, drift):
    edit_columns(v3 / EPISODES, {START: [0, 0.8, (41 + drift) / 30, 0]})
    dataset = Dataset(v3)
    check(dataset, 2)
    assert "drifted" in dataset.notes[0]


def test_gaps_between_the_episodes_of_a_video(v3):
    codes = codes_of([24, 17, 31])
    write_h264(v3 / V3_VIDEO, codes, [100 * n + 70 * e for n, (e, _) in enumerate(codes)])
    for episode in range(3):
        check(Dataset(v3), episode)


def test_clips_with_a_spare_frame_each(v3):
    write_h264(v3 / V3_VIDEO, codes_of([25, 18, 32]))
    times = {START: np.array([0, 25, 43, 0]) / 30, END: np.array([25, 43, 75, 20]) / 30}
    edit_columns(v3 / EPISODES, times)
    check(Dataset(v3), 2)


def test_a_deleted_episode_still_in_the_video(v3):
    edit_table(v3 / EPISODES, lambda table: table.take([0, 2, 3]))
    dataset = Dataset(v3)
    check(dataset, 2)
    assert "recorded times" in dataset.notes[0]
    edit_columns(v3 / EPISODES, {START: [0, 41.6 / 30, 0]})
    with pytest.raises(UserError, match="drifted"):
        Dataset(v3).observation(2, 0)


def test_time_past_the_end_of_a_merged_video(v3):
    edit_columns(v3 / EPISODES, {START: [0, 500.8, 41 / 30, 0]})
    with pytest.raises(UserError, match=r"500\.80 s.*past the video's end at 2\.40 s.*merged"):
        Dataset(v3).observation(1, 0)
    check(Dataset(v3), 2)


def test_rows_in_the_file_after_the_listed_one(v3):
    edit_columns(v3 / EPISODES, {"data/file_index": [0, 0, 0, 1]})
    dataset = Dataset(v3)
    check(dataset, 2)
    assert "file-001" in dataset.notes[0]
    assert v3 / "data/chunk-000/file-001.parquet" in dataset.files(2)


def test_a_video_named_one_file_early_is_refused(v3):
    edit_columns(v3 / EPISODES, {f"videos/{FRONT}/file_index": [0, 0, 0, 0]})
    check(Dataset(v3), 0)
    with pytest.raises(UserError, match="wrong file"):
        Dataset(v3).observation(3, 0)


def test_a_video_named_one_file_late_is_refused(v3):
    edit_columns(v3 / EPISODES, {f"videos/{WRIST}/file_index": [1, 0, 1, 1]})
    with pytest.raises(UserError, match=r"on top of episode 2.*wrong file"):
        Dataset(v3).observation(0, 0)


def test_clips_stored_in_another_order(v3):
    codes = codes_of([24, 17, 31])
    write_h264(v3 / V3_VIDEO, codes[24:] + codes[:24])
    times = {START: np.array([48, 0, 17, 0]) / 30, END: np.array([72, 17, 48, 20]) / 30}
    edit_columns(v3 / EPISODES, times)
    for episode in range(3):
        check(Dataset(v3), episode)


def test_damaged_video_metadata_never_gives_a_wrong_frame(v3):
    rng, original, outcomes = random.Random(0), pq.read_table(v3 / EPISODES), set()
    for _ in range(60):
        column = rng.choice([START, END, "length", f"videos/{FRONT}/file_index"])
        values, episode = original[column].to_pylist(), rng.randrange(4)
        values[episode] += rng.choice([-1, 1]) * (
            rng.choice([0.4, 1, 3, 17, 24, 900]) / 30 if column in (START, END) else 1
        )
        pq.write_table(original, v3 / EPISODES)
        edit_columns(v3 / EPISODES, {column: values})
        dataset = Dataset(v3)
        for asked in range(4):
            try:
                check(dataset, asked, [dataset.length(asked) - 1])
                outcomes.add("read")
            except UserError:
                outcomes.add("refused")
    assert outcomes == {"read", "refused"}


def test_scrambled_offsets_and_shuffled_rows(images):
    edit_columns(images / EPISODES, {"dataset_from_index": [12, 0], "dataset_to_index": [3, 9]})
    table = pq.read_table(images / V3_ROWS).take(np.random.default_rng(0).permutation(21))
    pq.write_table(table, images / V3_ROWS, row_group_size=5, write_statistics=False)
    check(Dataset(images), 1, range(12))


def test_episode_list_in_several_files(v3):
    table = pq.read_table(v3 / EPISODES)
    pq.write_table(table[:2], v3 / EPISODES)
    pq.write_table(table[2:], (v3 / EPISODES).with_name("file-001.parquet"))
    dataset = Dataset(v3)
    check(dataset, 2)
    assert dataset.notes == []


def test_tasks(v3):
    tasks = v3 / "meta/tasks.parquet"
    pq.write_table(pa.table({"task_index": [1, 0], "__index_level_0__": ["b", "a"]}), tasks)
    edit_columns(v3 / V3_ROWS, {"task_index": [0] * 20 + [1] * 4 + [7] * 17})
    dataset = Dataset(v3)
    assert [dataset.observation(0, frame)["task"] for frame in (19, 20)] == [["a"], ["b"]]
    assert dataset.observation(1, 0)["task"] == ["Open the drawer"]
    assert "no task in tasks.parquet" in dataset.notes[-1]
    edit_columns(v3 / EPISODES, {"tasks": [["x", "y"]] * 4})
    with pytest.raises(UserError, match=r"workload\.task"):
        Dataset(v3).observation(1, 0)
    assert Dataset(v3).observation(1, 0, task="mine")["task"] == ["mine"]


def test_a_third_party_writer(v2):
    shutil.rmtree(v2 / f"videos/chunk-000/{WRIST}")
    edit_text(v2 / "meta/info.json", '"observation.state"', '"state"')
    edit_text(v2 / "meta/tasks.jsonl", "Open the drawer", "valid")
    edit_text(v2 / "meta/episodes.jsonl", '"length": 17', '"length": 99')
    edit_columns(v2 / V2_ROWS, {"timestamp": np.arange(1, 18) / 30})
    edit_table(v2 / V2_ROWS, lambda table: table.drop_columns("frame_index"))
    edit_table(v2 / V2_ROWS, lambda table: table.rename_columns({"observation.state": "state"}))
    dataset = Dataset(v2)
    check(dataset, 1)
    assert dataset.cameras == [FRONT] and WRIST in dataset.notes[0]
    assert dataset.observation(1, 0)["task"] == ["Open the drawer"]


def test_a_camera_of_an_unknown_dtype_is_not_dropped_in_silence(v3):
    info = json.loads((v3 / "meta/info.json").read_text())
    info["features"][FRONT]["dtype"] = "uint16"
    (v3 / "meta/info.json").write_text(json.dumps(info))
    dataset = Dataset(v3)
    assert dataset.cameras == [WRIST] and f"{FRONT} has dtype 'uint16'" in dataset.notes[0]


def test_chunks_follow_the_template(v2):
    edit_text(v2 / "meta/info.json", '"chunks_size": 1000', '"chunks_size": 2')
    for path in list(v2.rglob("episode_000002.*")):
        moved = Path(str(path).replace("chunk-000", "chunk-001"))
        moved.parent.mkdir(parents=True, exist_ok=True)
        path.rename(moved)
    check(Dataset(v2), 2)


def test_a_dropped_frame_is_refused_and_the_rest_read(v2):
    kept = [frame for frame in range(17) if frame != 5]
    write_h264(v2 / V2_VIDEO, [(1, frame) for frame in kept], [100 * frame for frame in kept])
    check(Dataset(v2), 1, [4, 6, 16])
    with pytest.raises(UserError, match=r"16 frames for the episode's 17 rows.*frame 5"):
        Dataset(v2).observation(1, 5)


def test_rows_trimmed_without_their_video(v2):
    edit_table(v2 / V2_ROWS, lambda table: table[5:])
    assert code(Dataset(v2).observation(1, 0)[FRONT]) == (1, 5)
    edit_columns(v2 / V2_ROWS, {"frame_index": range(12)})
    with pytest.raises(UserError, match="timestamps disagree"):
        Dataset(v2).observation(1, 0)


def test_jpeg_and_images_beside_the_rows(images):
    jpeg = io.BytesIO()
    with av.open(jpeg, "w", format="mjpeg") as container:
        stream = container.add_stream("mjpeg", width=64, height=48, pix_fmt="yuvj420p")
        container.mux(stream.encode(av.VideoFrame.from_ndarray(picture(3, 4))) + stream.encode())
    (images / "a.jpg").write_bytes(jpeg.getvalue())
    cells = [(None, "a.jpg"), (jpeg.getvalue(), "label"), (b"junk", None), (None, None)]
    cells = [{"bytes": content, "path": path} for content, path in (cells * 6)[:21]]
    edit_columns(images / V3_ROWS, {FRONT: cells})
    dataset = Dataset(images)
    assert [code(dataset.observation(0, frame)[FRONT]) for frame in (0, 1)] == [(3, 4)] * 2
    assert images / "a.jpg" in dataset.files(0)
    for frame in (2, 3):
        with pytest.raises(UserError, match=f"frame {frame} .* image"):
            dataset.observation(0, frame)


def test_bom_crlf_blank_lines_and_home(v2, monkeypatch):
    for name in ("info.json", "tasks.jsonl", "episodes.jsonl"):
        path = v2 / "meta" / name
        path.write_bytes(b"\xef\xbb\xbf" + path.read_bytes().replace(b"\n", b"\r\n\r\n"))
    monkeypatch.setenv("HOME", str(v2.parent))
    dataset = Dataset(f"~/{v2.name}")
    assert dataset.observation(0, 0)["task"] == ["Stack the blocks"] and dataset.notes == []


@pytest.mark.parametrize("name", [V3_ROWS, V3_VIDEO, EPISODES, "meta/tasks.parquet"])
@pytest.mark.parametrize("damage", ["finalised", "Git LFS"])
def test_broken_files_are_named_with_the_cause(v3, name, damage):
    content = (v3 / name).read_bytes()
    pointer = b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"
    (v3 / name).write_bytes(pointer if damage == "Git LFS" else content[: len(content) // 3])
    with pytest.raises(UserError, match=f"{name}.*{damage}"):
        Dataset(v3).observation(1, 16)


@pytest.mark.parametrize("name", ["coded_v21", "coded_v30"])
@pytest.mark.parametrize(
    ("episode", "frame", "message"),
    [
        (1, 17, "no frame 17: its 17 frames are 0 to 16"),
        (1, -1, "no frame -1"),
        (1, 0.5, "no frame 0.5"),
        (9, 0, "no episode 9: it lists . episodes, 0 to"),
        (-1, 0, "whole number"),
    ],
)
def test_out_of_range(name, episode, frame, message):
    with pytest.raises(UserError, match=message):
        Dataset(CODED / name).observation(episode, frame)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"codebase_version": "v1.6"}, "codebase_version 'v1.6'. Convert"),
        ({"fps": None}, "fps"),
        ({"chunks_size": "1000"}, "info.json.*got `str`.*chunks_size.*Correct it"),
        ({"video_path": None}, "no video_path"),
        ({"features": {"action": {}}}, "no feature observation.state"),
        ({"data_path": "{unknown}"}, "data_path"),
        ({"video_path": "elsewhere/{video_key}.mp4"}, "no video files"),
    ],
)
def test_bad_info(v2, change, message):
    path = v2 / "meta/info.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | change))
    with pytest.raises(UserError, match=message):
        Dataset(v2).observation(0, 0)


def test_missing_parts(v2):
    (v2 / V2_VIDEO).unlink()
    with pytest.raises(UserError, match=r"episode_000001\.mp4 is missing"):
        Dataset(v2).observation(1, 0)
    with pytest.raises(UserError, match=r"no meta/info\.json"):
        Dataset(v2.parent)
    with pytest.raises(UserError, match="not a folder"):
        Dataset(v2 / "nothing")


@pytest.mark.parametrize("place", ["info", "video_info"])
@pytest.mark.parametrize("flag", ["is_depth_map", "video.is_depth_map"])
def test_a_depth_map_is_not_a_camera(v3, place, flag):
    info = json.loads((v3 / "meta/info.json").read_text())
    info["features"][FRONT][place] = {flag: True}
    info["features"][WRIST][place] = {flag: False}
    (v3 / "meta/info.json").write_text(json.dumps(info))
    dataset = Dataset(v3)
    assert set(dataset.observation(0, 0)) == {WRIST, "observation.state", "task"}
    assert dataset.notes == [f"{FRONT} is a depth map, not a colour camera, and is left out"]
    with pytest.raises(UserError, match=f"colour cameras, which are {WRIST}"):
        dataset.observation(0, 0, cameras=[FRONT])
