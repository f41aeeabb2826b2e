"""The global switches that change what every line costs."""

from enum import Enum


class Switch(Enum):
    """Each has its name in a report, and a pattern for a line that sets it."""

    ANOMALY = "anomaly detection", "anomaly"
    DETERMINISTIC = "deterministic algorithms", "deterministic"
    TF32 = "TF32", "tf32|matmul_precision|fp32_precision"
    ATTENTION = "attention back ends", "sdpa?_kernel|_sdp"
    THREADS = "threads", "(?i)num_threads"
    AUTOCAST = "autocast", "autocast|-mixed|[bf][fp]16 ?="
    DEFAULT_DTYPE = "default dtype", "default_dtype"
    CUDNN_BENCHMARK = "cudnn.benchmark", "benchmark"
    CUDNN_DETERMINISTIC = "cudnn.deterministic", "deterministic"
    CUDNN = "cudnn.enabled", "cudnn"
    MKLDNN = "mkldnn.enabled", "mkldnn"
    PROFILER = "torch's profiler", "profile"
    GARBAGE_COLLECTION = "garbage collection", r"gc\."

    def __init__(self, title: str, setter: str) -> None:
        self.title, self.setter = title, setter
