"""What the benchmark finds. The fields' names are the keys of results.json."""

from dataclasses import asdict, dataclass, field

from harness.files import Json

FORMAT = 1  # of results.json


@dataclass
class Row:
    """One side's figures in a case. Those that the case does not measure are None."""

    name: str
    loss: float | None = None  # on held-out text; in a race, the median of `losses`
    losses: list[float] | None = None  # one for each seed
    tokens: float | None = None  # trained on
    train_s: float | None = None
    process_s: float | None = None  # from start to exit
    seconds: list[float] | None = None  # of each timed step or sample
    tokens_per_s: float | None = None
    share_of_peak: float | None = None
    memory_gb: float | None = None
    planned_gb: float | None = None
    speed_ratio: float | None = None  # to the peer: higher is better
    memory_ratio: float | None = None  # to the peer: lower is better
    overhead: float | None = None  # the share of the loop's time that is not the bare model and optimizer

    def as_json(self) -> Json:
        return {key: value for key, value in asdict(self).items() if value is not None}


@dataclass
class Contest:
    """The outcome of one case. If it failed, these are the rows that it had measured by then."""

    title: str
    rows: list[Row] = field(default_factory=list)
    error: Exception | None = None
    out_of_time: bool = False  # --check left it unfinished

    def as_json(self) -> Json:
        stored: Json = {"title": self.title, "rows": [row.as_json() for row in self.rows]}
        if self.error:
            stored["error"] = str(self.error)
        if self.out_of_time:
            stored["out_of_time"] = True
        return stored


@dataclass
class Hardware:
    """The machine, its limits, and the code that ran on it."""

    git_commit: str | None
    versions: dict[str, str]
    device: str
    processor: str
    system: str
    dtype: str
    measured_flops: float  # a second, in a large matrix product
    peak_flops: float  # a GPU's published peak where that is known, as MFU has it; otherwise the measured one
    peak_bytes_per_s: float  # read from memory


@dataclass
class GpuTests:
    """How pytest ended on tests/test_gpu.py, and the lines that it printed."""

    status: int
    output: list[str]


@dataclass
class Results:
    toy: bool
    hardware: Hardware
    tests: GpuTests | None  # only with --check
    contests: dict[str, Contest] = field(default_factory=dict)

    def as_json(self) -> Json:
        return {
            "format": FORMAT,
            "toy": self.toy,
            "hardware": asdict(self.hardware),
            "tests": asdict(self.tests) if self.tests else {},
            "contests": {name: contest.as_json() for name, contest in self.contests.items()},
        }
