"""Times every feature through every interface, and with --cases runs slipwarp's presets beside other tools."""

import argparse
import json
import os
import platform
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path

import torch

import slipwarp
from slipwarp.configuration import PRESETS, models
from slipwarp.data.cohort import Pair, find_patients
from slipwarp.data.outputs import check_writable
from slipwarp.devices import default_device
from slipwarp.errors import InputError, show_input_errors_in_one_line
from slipwarp.synthesis import Phantom

from . import tables
from .comparison import METHODS, PEERS, Case
from .features import INTERFACES, Features
from .inputs import Inputs, grid_for, write_inputs
from .measuring import Row, attempted

SIZES = ("small", "clinical")
_WARM_ALREADY = ("register", "training")  # By `_load_kernels`, or by taking the median step.


def parse(words: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser("python -m scripts.benchmark", description=__doc__, allow_abbrev=False)
    add = parser.add_argument
    add("out_dir", type=Path)
    add(
        "--features", nargs="*", default=["*"], metavar="PATTERN", help="such as 'register * best'; none skips them all"
    )
    add("--interfaces", nargs="+", default=INTERFACES, choices=INTERFACES)
    add("--sizes", nargs="+", default=SIZES, choices=SIZES)
    add("--slices", type=int, default=150, help="of the clinical size, whose slices are 512 x 512")
    add("--label_env", type=Path, help="what scripts/make_label_env.py made; by default .label, if it is there")
    add("--cases", nargs="+", default=[], type=Path, metavar="LIST", help="case lists or datasets to compare on")
    add("--only", nargs="+", default=["*"], metavar="PATTERN", help="the names of the cases to use")
    add("--methods", nargs="+", choices=METHODS, help="by default the presets, and with --peers_python the peers")
    add("--peers_python", type=Path, help="the Python of an environment that has the peers")
    options = parser.parse_args(words)
    options.methods = options.methods or (METHODS if options.peers_python else PRESETS)
    if options.cases and PEERS.keys() & set(options.methods) and not os.access(options.peers_python or "", os.X_OK):
        parser.error("the peers need --peers_python, the path of a Python that has them")
    if options.label_env and not (options.label_env / "start").is_file():
        parser.error(f"{options.label_env} is not a folder that scripts/make_label_env.py made")
    options.label_env = options.label_env or next(Path(__file__).parents[2].glob(".label"), None)
    return options


def chosen_features(options: argparse.Namespace) -> list[str]:
    names = [name for name, _ in Features(Inputs(Path(), grid_for("small", 0)), Path(), None, ExitStack())]
    return _matching(names, options.features, "feature")


def chosen_pairs(options: argparse.Namespace) -> list[tuple[str, Pair]]:
    pairs = [(path.stem, pair) for path in options.cases for patient in find_patients(path) for pair in patient.pairs]
    names = _matching([pair.name for _, pair in pairs], options.only, "case") if options.cases else []
    return [(source, pair) for source, pair in pairs if pair.name in names]


def time_features(names: list[str], options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    """Each is run once in Python on the small input first, so that no time holds compilation."""
    small = write_inputs(scratch / "small", grid_for("small", 0))
    warm_ups = dict(rehearsal := Features(small, scratch / "warm-up", None, ExitStack()))
    for size in options.sizes:
        inputs = small if size == "small" else write_inputs(scratch / size, grid_for(size, options.slices))
        with ExitStack() as stack:
            features = Features(inputs, scratch / f"{size} outputs", options.label_env, stack)
            for name, ways in (each for each in features if each[0] in names):
                if not name.startswith(_WARM_ALREADY) and (warm_up := warm_ups.pop(name, {}).get("python")):
                    rehearsal.clear()
                    attempted(warm_up)
                for interface in (each for each in ways if each in options.interfaces):
                    features.clear()
                    row = {"feature": name, "interface": interface, "size": size}
                    yield row | {"shape": "x".join(map(str, inputs.grid.shape))} | attempted(ways[interface])


def compare(pairs: list[tuple[str, Pair]], options: argparse.Namespace, scratch: Path) -> Iterator[Row]:
    for index, (source, pair) in enumerate(pairs):
        case = Case.write(pair, scratch / f"case {index}")
        for method in options.methods:
            row = {"list": source, "case": pair.name, "task": case.task, "method": method}
            yield row | attempted(partial(case.run, method, options.peers_python))


def main(words: Sequence[str] | None = None) -> None:
    options = parse(words)
    features, pairs, folder = chosen_features(options), chosen_pairs(options), options.out_dir
    check_writable(folder, ["features.csv", "comparison.csv"], options.cases)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "machine.json").write_text(json.dumps(_machine(), indent=2) + "\n", encoding="utf-8")
    _load_kernels()
    timed, compared = list[Row](), list[Row]()
    with tempfile.TemporaryDirectory(dir=folder.absolute()) as scratch:
        # The tables are written after each row, so a run that is cut short keeps what it has.
        for row in compare(pairs, options, Path(scratch)):
            compared.append(_shown(row))
            tables.write_comparison(compared, folder)
        tables.plot(compared, folder / "error_against_time.png")
        for row in time_features(features, options, Path(scratch)) if features else ():
            timed.append(_shown(row))
            tables.write_features(timed, folder)
    if failed := sum("failure" in row for row in (*timed, *compared)):
        sys.exit(f"{failed} of {len(timed) + len(compared)} runs failed; the tables in {folder} say why.")


def _matching(names: list[str], patterns: Sequence[str], kind: str) -> list[str]:
    for pattern in patterns:
        if not any(fnmatchcase(name, pattern) for name in names):
            raise InputError(f"No {kind} matches {pattern!r}. There are: {', '.join(names) or 'none'}.")
    return [name for name in names if any(fnmatchcase(name, pattern) for pattern in patterns)]


def _load_kernels() -> None:
    breath = Phantom().pair(6.0)
    for model in models():
        slipwarp.register(breath.fixed, breath.moving, model, "fast").prepare(report=True)


def _shown(row: Row) -> Row:
    keys = "feature", "interface", "size", "case", "method", "seconds", "peak_gib", "tre_mm", "dice_mean", "failure"
    words = (f"{key} {row[key]:.2f}" if isinstance(row[key], float) else row[key] for key in keys if key in row)
    print(*words, sep=", ", flush=True)
    return row


def _machine() -> Row:
    processors = [line for line in Path("/proc/cpuinfo").read_text().splitlines() if line.startswith("model name")]
    return {
        "processor": processors[0].partition(": ")[2] if processors else platform.machine(),
        "cores": len(os.sched_getaffinity(0)),
        "threads": torch.get_num_threads(),
        "device": default_device(),
        "load_before": os.getloadavg()[0],
        "versions": {"slipwarp": slipwarp.__version__, "torch": torch.__version__, "python": platform.python_version()},
    }


if __name__ == "__main__":
    show_input_errors_in_one_line()
    main()
