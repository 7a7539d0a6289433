"""The compile cache under damage, on a bad disk, among racing processes and beside other users."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import hybrid
from hybrid import archive, cache, store
from tests.runtime.test_compile_cache import folder, gain_of, path, save  # noqa: F401

# ruff: noqa: F811  # the fixtures are imported

pytestmark = pytest.mark.skipif(os.name != "posix", reason="needs owners, modes and resource limits")
NOBODY = 65534
PRELUDE = """
import os, resource, sys
import hybrid
from hybrid import cache, store
from tests.runtime.test_compile_cache import gain_of
"""


def python(code, *arguments):
    command = [sys.executable, "-B", "-c", PRELUDE + code, *map(str, arguments)]
    return subprocess.check_output(command, cwd=Path(__file__).parents[2], text=True).split()


def test_damage_anywhere_in_an_entry_changes_no_answer(path, folder):
    def answers():
        network = hybrid.load(path, executor="host")
        return gain_of(network), gain_of(network, rows=1)  # which needs the entry's copy of the graph

    hybrid.load(path, executor="host")
    (entry,) = folder.iterdir()
    whole = entry.read_bytes()
    for place in [*range(0, len(whole), len(whole) // 60), *range(len(whole) - 24, len(whole))]:
        for name in os.listdir(folder):
            cache.discard(name)
        entry.write_bytes(whole[:place] + bytes([whole[place] ^ 0x40]) + whole[place + 1 :])
        entry.chmod(0o600)
        assert answers() == (2, 2)


def test_a_large_graph_that_is_damaged_in_its_entry_is_read_again_from_its_file(path, folder, monkeypatch):
    monkeypatch.setattr(store, "CHECKED_GRAPH_BYTES", 0)
    hybrid.load(path)
    (entry,) = folder.iterdir()
    data = entry.read_bytes()
    place = data.rindex(b"MatMul")
    entry.write_bytes(data[:place] + b"m" + data[place + 1 :])
    first, second = hybrid.load(path), hybrid.load(path)
    assert first.model.source.graph().nodes[0].op == "MatMul" and not entry.exists()
    save(path, 3)
    with pytest.raises(hybrid.ModelError, match="load the model again"):
        gain_of(second, rows=1)


def test_a_damaged_digest_is_worked_out_again(path, folder, monkeypatch):
    monkeypatch.setattr(cache, "REMEMBER_FROM_BYTES", 0)
    monkeypatch.setattr(cache, "SETTLED_NS", -(10**9))
    right = cache.file_digest(path)
    (note,) = folder.iterdir()
    note.write_bytes(b"\xff" + note.read_bytes()[1:])
    assert cache.file_digest(path) == right


@pytest.mark.parametrize("make", [os.mkdir, os.mkfifo, lambda name: os.symlink(name, name)])
def test_an_entry_that_is_no_file_is_passed_over(path, folder, make):
    hybrid.load(path)
    (entry,) = folder.iterdir()
    entry.unlink()
    make(entry)
    assert gain_of(hybrid.load(path)) == 2


def test_a_full_disk_only_costs_time_and_leaves_nothing(path, folder):
    code = """
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
for store.CHILD_FROM_BYTES in (1 << 20, 0):
    print(gain_of(hybrid.load(sys.argv[1])))"""
    assert python(code, path) == ["2.0", "2.0"]
    assert list(folder.iterdir()) == []


def test_a_read_only_cache_is_still_read_and_only_costs_time():
    """Modes do not bind root, who therefore becomes another user once everything is imported."""
    code = f"""
from pathlib import Path
from hybrid.worker import Job
from tests.runtime.test_compile_cache import save
home = Path(sys.argv[1])
os.environ["HYBRID_CACHE_DIR"] = str(home / "warm-up")
gain_of(hybrid.load(save(home / "warm-up.onnx", 1)), rows=1)
if os.geteuid() == 0:
    os.chown(home, {NOBODY}, {NOBODY})
    os.setuid({NOBODY})
os.environ["HYBRID_CACHE_DIR"] = str(home)
old, new = save(home / "old.onnx", 2), save(home / "new.onnx", 3)
hybrid.load(old)
cache.folder().chmod(0o500)
print(gain_of(hybrid.load(new)), gain_of(hybrid.load(new), rows=1), len(os.listdir(cache.folder())))
del Job.run
print(gain_of(hybrid.load(old)))"""
    with tempfile.TemporaryDirectory() as home:  # since that user could not reach `tmp_path`
        assert python(code, home) == ["3.0", "3.0", "1", "2.0"]


def test_racing_processes_build_evict_and_delete_without_a_wrong_answer(tmp_path, folder, monkeypatch):
    paths = [save(tmp_path / f"{gain}.onnx", gain) for gain in range(4)]
    hybrid.load(paths[0], executor="host")
    room = next(folder.iterdir()).stat().st_size * 5 // 2
    monkeypatch.setenv("HYBRID_CACHE_BYTES", str(room))
    code = """
import random, shutil
for seed in range(4):
    if not os.fork():
        rng = random.Random(seed)
        for turn in range(40):
            gain = rng.randrange(4)
            network = hybrid.load(sys.argv[1 + gain], executor="host")
            if seed == 0 and turn % 8 == 0:
                shutil.rmtree(cache.folder(), ignore_errors=True)
            assert gain_of(network) == gain_of(network, rows=1) == gain
        os._exit(0)
print(*(os.wait()[1] for _ in range(4)))"""
    assert python(code, *paths) == ["0"] * 4
    assert {entry.suffix for entry in folder.iterdir()} == {".plan"}
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= room


class Marker:
    """Unpickling it makes a folder."""

    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def give_away(path, monkeypatch):
    if os.geteuid() == 0:
        os.chown(path, NOBODY, NOBODY)
    else:  # only root can give a file away
        monkeypatch.setattr(os, "geteuid", lambda: os.getuid() + 1)


def through_link(path, monkeypatch):
    path.symlink_to(path.rename(path.with_name("elsewhere")))


@pytest.mark.parametrize("subject", ["entry", "folder"])
@pytest.mark.parametrize(
    "expose",
    [None, lambda path, _: path.chmod(0o720), lambda path, _: path.chmod(0o702), give_away, through_link],
    ids=["private", "group", "others", "owner", "link"],
)
def test_what_another_user_could_have_written_is_never_unpickled(path, folder, monkeypatch, subject, expose):
    hybrid.load(path, executor="host")
    (entry,) = folder.iterdir()
    entry.write_bytes(b"")
    archive.write(entry, {"externals": Marker(marker := path.with_name("unpickled"))})
    if expose is None:
        with pytest.raises(AttributeError):
            hybrid.load(path, executor="host")
    else:
        expose(entry if subject == "entry" else folder, monkeypatch)
        assert gain_of(hybrid.load(path, executor="host")) == 2
    assert marker.exists() == (expose is None)


def test_entries_are_private_under_any_umask_and_none_goes_into_a_shared_folder(path, folder):
    previous = os.umask(0)
    try:
        hybrid.load(path)
    finally:
        os.umask(previous)
    (entry,) = folder.iterdir()
    assert (folder.stat().st_mode & 0o777, entry.stat().st_mode & 0o777) == (0o700, 0o600)
    folder.chmod(0o777)
    assert gain_of(hybrid.load(save(path, 3))) == 3 and list(folder.iterdir()) == [entry]


def test_the_drafts_of_killed_builds_count_against_the_bound(path, folder, monkeypatch):
    hybrid.load(path)
    (entry,) = folder.iterdir()
    monkeypatch.setenv("HYBRID_CACHE_BYTES", str(room := 3 * entry.stat().st_size))
    for k in range(8):
        (folder / f"{k}.draft").write_bytes(entry.read_bytes())
    with cache.draft(or_elsewhere=True):
        assert sum(item.stat().st_size for item in folder.iterdir()) <= room


def test_the_number_of_entries_is_bounded(path, folder, monkeypatch):
    monkeypatch.setattr(cache, "MAX_ENTRIES", 2)
    for gain in range(4):
        hybrid.load(save(path, gain), executor="host")
    assert len(list(folder.iterdir())) == 2
