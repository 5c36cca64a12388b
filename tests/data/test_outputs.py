"""Whatever goes wrong while files are written, a folder holds the earlier set or the new one, and never a mixture."""

import errno
import multiprocessing
import os
import signal
from concurrent.futures import ThreadPoolExecutor
from itertools import count
from pathlib import Path

import pytest

from slipwarp import InputError
from slipwarp.data.outputs import check_writable, recover, staged

NAMES = ["field", "warped", "record"]
EARLIER = dict.fromkeys([*NAMES, "block"], "earlier")
MOVES = 8  # The plan, four files out and three in.
forking = pytest.mark.skipif(not hasattr(os, "fork"), reason="Needs fork.")


def write(folder, text):
    with staged(folder, NAMES, lambda: ["block"]) as scratch:
        for name in NAMES:
            (scratch / name).write_text(text)


def content(folder):
    return {path.name: path.read_text() for path in folder.iterdir()}


def in_a_process(function):
    process = multiprocessing.get_context("fork").Process(target=function)
    process.start()
    return process


def exit_code(process):
    process.join()
    return process.exitcode


def kill_this_process():
    os.kill(os.getpid(), signal.SIGKILL)


def before_move(number, action, patch=setattr):
    moves, replace = count(), Path.replace
    patch(Path, "replace", lambda *paths: (next(moves) == number and action(), replace(*paths))[1])


@pytest.fixture
def folder(tmp_path):
    for name, text in EARLIER.items():
        (tmp_path / name).write_text(text)
    return tmp_path


def test_a_write_replaces_its_files_removes_outdated_ones_and_keeps_the_rest(folder):
    (folder / "mine").write_text("mine")
    write(folder, "new")
    assert content(folder) == dict.fromkeys(NAMES, "new") | {"mine": "mine"}


@pytest.mark.parametrize("move", range(MOVES))
@pytest.mark.parametrize("error", [OSError(errno.ENOSPC, "No space left on device"), KeyboardInterrupt()])
def test_an_error_at_any_move_puts_the_earlier_files_back(folder, monkeypatch, move, error):
    def fail():
        raise error

    before_move(move, fail, monkeypatch.setattr)
    with pytest.raises(InputError if isinstance(error, OSError) else KeyboardInterrupt):
        write(folder, "new")
    assert content(folder) == EARLIER


@forking
@pytest.mark.parametrize("move", range(MOVES))
def test_a_kill_at_any_move_leaves_no_mixture_that_looks_whole_and_loses_nothing(folder, move):
    assert exit_code(in_a_process(lambda: (before_move(move, kill_this_process), write(folder, "new")))) == -9
    if (folder / "record").exists():
        assert {name: (folder / name).read_text() for name in EARLIER} == EARLIER
    recover(folder)
    assert content(folder) == EARLIER


@forking
def test_the_next_write_clears_away_a_killed_ones_scratch_folder(folder):
    def die_writing():
        with staged(folder, NAMES) as scratch:
            (scratch / "field").write_text("half")
            kill_this_process()

    assert exit_code(in_a_process(die_writing)) == -9
    assert (folder / "field").read_text() == "earlier" and len(list(folder.iterdir())) == len(EARLIER) + 1
    write(folder, "new")
    assert content(folder) == dict.fromkeys(NAMES, "new")


def test_a_living_writers_scratch_folder_is_left_alone(folder):
    with staged(folder, ["slow"]) as scratch:
        (scratch / "slow").write_text("slow")
        write(folder, "new")
    assert content(folder) == dict.fromkeys(NAMES, "new") | {"slow": "slow"}


def write_and_look(folder, writer):
    def look():
        assert len({(folder / name).read_text() for name in NAMES}) == 1
        return []

    for turn in range(8):
        with staged(folder, NAMES, look) as scratch:
            for name in NAMES:
                (scratch / name).write_text(f"{writer} {turn}")


@forking
def test_processes_and_threads_that_write_at_once_never_mix_their_files(folder):
    processes = [in_a_process(lambda writer=writer: write_and_look(folder, writer)) for writer in "abc"]
    with ThreadPoolExecutor(3) as threads:
        list(threads.map(write_and_look, [folder] * 3, "def"))
    assert [exit_code(process) for process in processes] == [0, 0, 0]
    assert content(folder) == dict.fromkeys(NAMES, (folder / "record").read_text()) | {"block": "earlier"}


@forking
@pytest.mark.parametrize(
    ("protected", "mode", "target"), [(".", 0o555, "."), ("field", 0o444, "."), ("shut", 0, "shut/a/b")]
)
def test_a_read_only_folder_or_file_is_refused_before_the_work(folder, protected, mode, target):
    def as_a_user():
        os.chdir(folder)
        if os.geteuid() == 0:  # Root may write anywhere.
            os.setuid(65534)
        with pytest.raises(InputError, match="read-only"):
            check_writable(Path(target), ["field"])

    (folder / "shut").mkdir()
    for path in (folder, *folder.iterdir()):
        path.chmod(0o777)
    (folder / protected).chmod(mode)
    code = exit_code(in_a_process(as_a_user))
    (folder / protected).chmod(0o777)
    assert code == 0
