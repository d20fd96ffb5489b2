"""`Result`, and its storage in a CSV file like results.csv with a file of curves beside it."""

import csv
import io
import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from internal.experiments import BUDGET, Experiment

import crafter_ood_env as ood
from crafter_ood_env import InputError, require, runs
from crafter_runs.releases import VERSIONS, describe_code, is_shipped_name

COLUMNS = ["script", "flags", "seed", "steps", *ood.SCORES, "seconds", "hardware", "commit"]
TAG = re.compile(r"(code|textures|extended-from)=(\S+)")  # in the commit column, after the commit
SUMMARY_ROW = re.compile(
    r"|(grand |sub)?(totals?|sum|mean|average|avg|median|count|min|max|std|stdev):?", re.IGNORECASE
)


@dataclass
class Result:
    script: str
    flags: str
    seed: str
    steps: int
    scores: dict[str, float | None]
    budget: int  # BUDGET for a full run; otherwise its steps
    tags: dict[str, str] = field(default_factory=dict)
    seconds: str = ""
    hardware: str = ""
    commit: str = ""
    source: Path | None = None  # the argument through which the result was found
    logs: tuple[Path, ...] = ()
    episode_count: int | None = None
    success_rates: dict[str, float] = field(default_factory=dict)
    curve: list[list[float]] = field(default_factory=list)  # rows of step, score and return
    eval_curve: list[list[float]] = field(default_factory=list)

    @property
    def experiment(self) -> Experiment:
        notes = [
            describe_code(self.script, value) if key == "code" else f"{key.replace('-', ' ')} {value}"
            for key, value in self.tags.items()
        ]
        if self.budget != BUDGET:
            notes.append(f"{self.budget:,} steps")
        return Experiment(self.script, self.flags, tuple(filter(None, notes)))

    @property
    def identity(self) -> tuple:
        """Equal for a run directory and its row, also if the row predates the tags."""
        flags = " ".join(self.flags.split())
        return self.script, flags, self.seed, self.steps, *map(format_score, self.scores.values())


def format_score(score: float | None) -> str:
    return "" if score is None else f"{score:.3f}"


def is_near_budget(steps: int, budget: int = BUDGET) -> bool:
    """Complete rollouts and complete episodes end a little before the budget."""
    return 0.98 * budget < steps <= budget


def escape_formula(text: str) -> str:
    """Prefix an apostrophe to text that a spreadsheet would evaluate."""
    return re.sub(r"^(?=[-+=@\s'])", "'", text)


def parse_integer(text: str) -> int:
    """Also accept what spreadsheets write: 3.0, 1E+06, and 999,424 with any thousands separator."""
    is_grouped = re.fullmatch(r"\d{1,3}([.,\s']\d{3})+", text)
    return int(float(re.sub(r"\D", "", text) if is_grouped else text.replace(",", ".")))


def open_table(path: Path, required_columns: Sequence[str] = COLUMNS[:8]) -> csv.DictReader:
    text = path.read_text(encoding="utf-8-sig", errors="replace")
    delimiter = max(",;\t", key=text.partition("\n")[0].count)  # depends on the spreadsheet's locale
    reader = csv.DictReader(io.StringIO(text), delimiter=delimiter, restval="", skipinitialspace=True)
    reader.fieldnames = [name.strip().lower() for name in reader.fieldnames or []]
    missing = [name for name in required_columns if name not in reader.fieldnames]
    require(not missing, f"{path} lacks the column(s) {', '.join(missing)}")
    return reader


def read_rows(path: Path, columns: Sequence[str], required_count: int) -> Iterator[tuple[int, dict[str, str]]]:
    """Yield the line number and the cells of each row that is neither empty nor a spreadsheet's total."""
    reader = open_table(path, columns[:required_count])
    for raw_row in reader:
        row = {name: " ".join(raw_row.get(name, "").split()).removeprefix("'") for name in columns}
        if not SUMMARY_ROW.fullmatch(row[columns[0]]):
            yield reader.line_num, row


def parse_row(row: dict[str, str]) -> Result:
    scores = {name: float(row[name].replace(",", ".")) if row[name] else None for name in ood.SCORES}
    require(all(0 <= score <= 100 for score in scores.values() if score is not None), "a score is out of range")
    steps = parse_integer(row["steps"])
    tags = dict(TAG.findall(row["commit"]))
    is_full = bool(tags) or is_near_budget(steps)  # record.py writes tags, and writes only full runs
    if not tags and is_shipped_name(row["script"]):
        tags = {"code": VERSIONS[0]}  # the release that wrote no tags
    return Result(
        script=row["script"],
        flags=row["flags"],
        seed=str(parse_integer(row["seed"])),
        steps=steps,
        scores=scores,
        budget=BUDGET if is_full else steps,
        tags=tags,
        seconds=row["seconds"],
        hardware=row["hardware"],
        commit=TAG.sub("", row["commit"]).strip(),
    )


def get_curves_path(path: Path) -> Path:
    return path.with_suffix(".curves.jsonl")


def read_curves(path: Path) -> dict[tuple, dict]:
    """Return the success rates and curves that belong to the CSV file `path`, by `Result.identity`."""
    curves_path = get_curves_path(path)
    try:
        lines = curves_path.read_bytes().splitlines() if curves_path.exists() else []
        return {tuple(entry.pop("identity")): entry for entry in map(json.loads, filter(bytes.strip, lines))}
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{curves_path} is damaged: {error}") from None


def read_results_file(path: Path) -> Iterator[Result]:
    curves = read_curves(path)
    for line_number, row in read_rows(path, COLUMNS, required_count=8):
        if not (row["seed"] or row["script"].endswith(".py")):
            continue
        try:
            result = parse_row(row)
        except (ValueError, OverflowError) as error:
            raise InputError(f"line {line_number} of {path}: {error}") from None
        yield replace(result, **curves.get(result.identity, {}))


def append_lines(path: Path, lines: Sequence[str]) -> None:
    """Append atomically, with the file's own line ending. Its existing bytes stay."""
    data = path.read_bytes() if path.exists() else b""
    newline = b"\r\n" if b"\r\n" in data else b"\r" if b"\r" in data else b"\n"
    separator = newline if data and not data.endswith((b"\r", b"\n")) else b""
    runs.write_whole(path, data + separator + b"".join(line.encode() + newline for line in lines))


def append_results(path: Path, results: Sequence[Result]) -> None:
    """Append rows in the file's own delimiter and column order. The caller holds the file's lock."""
    if not path.exists() or not path.stat().st_size:
        append_lines(path, [",".join(COLUMNS)])
    reader = open_table(path)
    columns = reader.fieldnames or []
    require("commit" in columns, f"{path} lacks the column commit, which identifies each run's code")
    delimiter = reader.reader.dialect.delimiter
    rows = []
    curve_lines = []
    for result in results:
        tags = [f"{key}={value}" for key, value in result.tags.items()]
        row = {
            "script": escape_formula(result.script),
            "flags": result.flags,  # always starts with the name of a flag
            "seed": result.seed,
            "steps": result.steps,
            **{
                name: format_score(score).replace(".", "," if delimiter == ";" else ".")
                for name, score in result.scores.items()
            },
            "seconds": result.seconds,
            "hardware": escape_formula(result.hardware),
            "commit": escape_formula(" ".join([result.commit, *tags]).strip()),
        }
        text = io.StringIO()
        csv.writer(text, delimiter=delimiter).writerow([row.get(name, "") for name in columns])
        rows.append(text.getvalue().removesuffix("\r\n"))
        success_rates = {name: round(rate, 3) for name, rate in result.success_rates.items()}
        entry = {"identity": result.identity, "success_rates": success_rates, "curve": result.curve}
        curve_lines.append(json.dumps(entry | {"eval_curve": result.eval_curve}, separators=(",", ":")))
    append_lines(get_curves_path(path), curve_lines)
    append_lines(path, rows)
