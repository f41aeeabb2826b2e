import datetime
import pickle
import subprocess
import sys

CHECK = """
import datetime, pickle, sys, time
from pathlib import Path
from mlbench.agent import clock, patching
from mlbench.core.command import Board

board, patcher = Board(Path(sys.argv[1])), patching.Patcher()
clock.skip_pauses(board, patcher)
patcher.start()
class Timer:
    now = time.monotonic
read = lambda: [
    time.time(), Timer().now(), time.perf_counter_ns() / 1e9, datetime.datetime.now().timestamp()
]
before = read()
board.numbers[Board.PAUSED_S] = 1e6
assert all(abs(a - b - 1e6) < 1e3 for a, b in zip(before, read()))
assert pickle.loads(pickle.dumps(time.time)) is time.time
sys.stdout.buffer.write(pickle.dumps(datetime.datetime.now()))
"""


def test_every_clock_leaves_out_the_pauses(tmp_path):
    printed = subprocess.check_output([sys.executable, "-c", CHECK, tmp_path])
    assert type(pickle.loads(printed)) is datetime.datetime
