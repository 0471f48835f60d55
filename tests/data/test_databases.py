import gc
import os
import shutil
import subprocess
import sys
import tempfile
from contextlib import closing
from pathlib import Path

import lmdb
import numpy as np
import plyvel
import pytest

from caffe_facade.data.db.databases import new_database, open_database
from caffe_facade.errors import DataError, FileError
from tests.support import data_layer, make_net, run_python, write_lmdb

BACKENDS = pytest.mark.parametrize("backend", ["lmdb", "leveldb"])


def store(backend, records):
    if backend == "lmdb":
        with lmdb.open("db", map_size=2**26) as env, env.begin(write=True) as writing:
            writing.cursor().putmulti(records.items())
        return
    with closing(plyvel.DB("db", create_if_missing=True, write_buffer_size=2**16)) as database:
        for record in records.items():
            database.put(*record)


def contents():
    return {file.name: file.read_bytes() for file in Path("db").iterdir()}


@BACKENDS
def test_a_scan_starts_at_any_key_of_a_deep_database(backend, random):
    sizes = random.choice([0, 10, 900, 9000], 1500)
    records = {random.bytes(random.integers(1, 400)): random.bytes(1) * size for size in sizes}
    store(backend, records)
    database, expected = open_database("db", backend), sorted(records.items())
    assert list(database.scan()) == expected
    for index in range(1, len(expected)):
        assert next(database.scan(expected[index][0])) == expected[index]
        assert next(database.scan(expected[index - 1][0] + b"\0")) == expected[index]
    assert database.read(expected[-1][0], 2) == ([expected[-1], expected[0]], expected[1][0])


@BACKENDS
def test_a_read_goes_round_and_keeps_the_records_that_are_asked_for(backend, random):
    sizes = random.choice([0, 700, 3000, 40000], 300)
    records = {random.bytes(200): random.bytes(size) for size in sizes}
    store(backend, records)
    database, expected = open_database("db", backend), sorted(records.items()) * 4
    for first, count, step in random.integers(1, [300, 700, 9], (30, 3)).tolist():
        kept, after = range(step - 1, count, step), expected[first + count][0]
        chosen = [expected[first + place] for place in kept]
        assert database.read(expected[first][0], count, kept) == (chosen, after)


def test_a_script_may_hold_an_lmdb_open_before_and_after_a_net_does():
    write_lmdb("db", np.zeros((2, 1, 1, 1), np.uint8), [4, 5])
    with lmdb.open("db"):
        net = make_net(data_layer(batch=2))
    with lmdb.open("db"):
        assert net.forward()["label"].tolist() == [4, 5]


def test_an_lmdb_shows_later_commits():
    store("lmdb", {b"a": b"1"})
    database = open_database("db", "lmdb")
    store("lmdb", {b"b": bytes(10**5)})
    assert list(database.scan()) == [(b"a", b"1"), (b"b", bytes(10**5))]


def test_an_lmdb_of_another_layout_is_read_through_the_package():
    store("lmdb", {b"ab": b"1"})
    with Path("db/data.mdb").open("r+b") as file:  # The main tree's flags, in both meta pages.
        for page in 0, 1:
            file.seek(page * os.sysconf("SC_PAGE_SIZE") + 92)
            file.write(b"\2")
    first, second = open_database("db", "lmdb"), open_database("./db", "lmdb")
    assert list(first.scan()) == list(second.scan()) == [(b"ab", b"1")]


def test_a_damaged_lmdb_is_an_error():
    store("lmdb", {b"a": b"1"})
    content, metas = Path("db/data.mdb").read_bytes(), 2 * os.sysconf("SC_PAGE_SIZE")
    Path("db/data.mdb").write_bytes(content[:metas].ljust(len(content), b"\xff"))
    with pytest.raises(DataError, match="db is damaged"):
        list(open_database("db", "lmdb").scan())
    with pytest.raises(DataError, match="db is damaged"):
        open_database("db", "lmdb").read(b"", 1)


def test_reading_a_leveldb_needs_no_lock_changes_nothing_and_leaves_nothing(monkeypatch):
    monkeypatch.setattr(tempfile, "tempdir", tempfile.mkdtemp(dir="."))
    records = {b"%04d" % number: bytes(1000) for number in range(500)}
    store("leveldb", records)
    assert sum(map(len, contents().values())) < 250_000  # Snappy is at work.
    with closing(plyvel.DB("db")) as theirs:
        theirs.compact_range()
        theirs.delete(b"0007")
        del records[b"0007"]
        before = contents()
        assert dict(open_database("db", "leveldb").scan()) == records
        assert contents() == before
    gc.collect()
    assert not os.listdir(tempfile.gettempdir())


def test_a_leveldb_reader_never_writes_through_to_an_unfinished_table():
    store("leveldb", {b"a": b"1"})
    for number in range(1, 20):
        Path(f"db/{number:06}.ldb").write_text("being written")
    before = contents()
    assert list(open_database("db", "leveldb").scan()) == [(b"a", b"1")]
    assert contents() == before


def test_a_damaged_leveldb_is_an_error():
    store("leveldb", {b"%04d" % number: bytes(1000) for number in range(500)})
    for table in Path("db").glob("*.ldb"):
        os.truncate(table, 100)
    with pytest.raises(FileError, match="the LevelDB db"):
        list(open_database("db", "leveldb").scan())


@BACKENDS
def test_a_forked_child_reads_and_exits_without_disturbing_its_parent(backend):
    store(backend, {b"%04d" % number: bytes(1000) for number in range(500)})
    script = f"""
import os, sys
from caffe_facade.data.db.databases import open_database
database = open_database("db", "{backend}")
if os.fork():
    print(os.wait()[1])
print(len(list(database.scan())))
"""
    assert run_python("-c", script).stdout.split() == ["500", "0", "500"]


def test_the_wrong_backend_or_a_missing_extra_names_the_remedy(monkeypatch):
    store("leveldb", {b"a": b"1"})
    with pytest.raises(DataError, match="Give `backend: LEVELDB`"):
        make_net(data_layer())
    monkeypatch.setitem(sys.modules, "plyvel", None)
    with pytest.raises(FileError, match=r"caffe_facade\[leveldb\]"):
        open_database("db", "leveldb")


@BACKENDS
def test_an_interrupted_database_leaves_nothing(backend):
    with pytest.raises(KeyboardInterrupt), new_database(Path("db"), backend) as put:
        for number in range(1500):
            put(b"%d" % number, b"")
        raise KeyboardInterrupt
    assert not os.listdir()


def test_an_lmdb_is_read_in_little_address_space_and_without_its_lock_file():
    store("lmdb", {b"a": b"1"})
    os.truncate("db/data.mdb", 2**36)  # As `writemap=True` leaves it.
    os.remove("db/lock.mdb")
    script = """
import resource
from caffe_facade.data.db.databases import open_database
resource.setrlimit(resource.RLIMIT_AS, (2**35, 2**35))
print(*(list(open_database("db", "lmdb").scan()) for _ in range(2)))
"""
    assert run_python("-c", script).stdout == "[(b'a', b'1')] [(b'a', b'1')]\n"
    assert os.listdir("db") == ["data.mdb"]
    os.remove("db/data.mdb")


def test_an_lmdb_grows_as_it_is_written():
    with new_database(Path("db"), "lmdb") as put:
        for number in range(3000):
            put(b"%04d" % number, bytes(8000))
    with lmdb.open("db", readonly=True) as environment:
        assert environment.stat()["entries"] == 3000
        assert environment.info()["map_size"] <= 2 * os.path.getsize("db/data.mdb") < 3 * 24e6


def test_an_lmdb_that_is_cut_short_during_a_scan_is_an_error():
    store("lmdb", {b"%04d" % number: bytes(1000) for number in range(500)})
    records = open_database("db", "lmdb").scan()
    next(records)
    os.truncate("db/data.mdb", 20000)
    with pytest.raises(DataError, match="db is cut short"):
        list(records)


@pytest.mark.parametrize("size", [1000, 30000], ids=["in-a-leaf", "in-its-own-pages"])
def test_a_hole_in_an_lmdb_is_reported_with_a_key(size):
    store("lmdb", {b"%04d" % number: b"<%04d>" % number + bytes(size) for number in range(100)})
    content, page = bytearray(Path("db/data.mdb").read_bytes()), os.sysconf("SC_PAGE_SIZE")
    at = content.index(b"<0090>") // page * page
    content[at : at + page] = bytes(page)
    Path("db/data.mdb").write_bytes(content)
    with pytest.raises(DataError, match=r"db is damaged at or after record '00[6-9]\d'"):
        open_database("db", "lmdb").read(b"", 100)


def test_no_damage_to_an_lmdbs_structure_gives_a_foreign_error(random):
    sizes = random.choice([10, 900, 9000], 60)
    store("lmdb", {random.bytes(300): bytes(size) for size in sizes})
    content, page = np.fromfile("db/data.mdb", np.uint8), os.sysconf("SC_PAGE_SIZE")
    refused = 0
    for _ in range(300):
        damaged = content.copy()
        places = random.integers(len(content) // page, size=8) * page + random.integers(40, size=8)
        damaged[places] = random.integers(256, size=8)
        damaged.tofile("db/data.mdb")
        try:
            database = open_database("db", "lmdb")
            assert len(list(database.scan())) == len(database.read(b"", 60)[0])
        except (DataError, FileError):
            refused += 1
    assert 30 < refused < 300


@pytest.mark.parametrize("size", [2**15, 50000])
def test_a_leveldb_whose_log_is_cut_short_is_warned_of(size, capfd):
    with closing(plyvel.DB("db", create_if_missing=True)) as database:
        for number in range(100):
            database.put(b"%04d" % number, bytes(1000))
    assert len(list(open_database("db", "leveldb").scan())) == 100
    assert "cut short" not in capfd.readouterr().err
    os.truncate(*Path("db").glob("*.log"), size)
    assert len(list(open_database("db", "leveldb").scan())) < 50
    assert "db may lack records" in capfd.readouterr().err


def test_a_leveldbs_obsolete_files_are_passed_over(capfd):
    """As rsync leaves them. The keys are long, so that the manifest's entries span blocks."""
    records = {bytes([number]) * 40000: b"old" for number in range(8)}
    with closing(plyvel.DB("first", create_if_missing=True)) as database:
        for record in records.items():
            database.put(*record)
    shutil.copytree("first", "db")
    os.truncate(*Path("db").glob("MANIFEST-*"), 45)
    os.truncate(*Path("db").glob("*.log"), 200000)
    deleted, changed, later, *_ = records
    with closing(plyvel.DB("first")) as database:
        database.delete(deleted)
        database.put(changed, b"new")
        database.compact_range(start=b"\0", stop=b"\xff")
        database.put(later, b"logged")
    shutil.copytree("first", "db", dirs_exist_ok=True)
    Path("db/000099 (copy).log").write_text("Not LevelDB's.")
    Path("db/latest").symlink_to("nowhere")
    del records[deleted]
    assert dict(open_database("db", "leveldb").scan()) == records | {
        changed: b"new",
        later: b"logged",
    }
    assert "may lack" not in capfd.readouterr().err


def test_a_leveldb_without_its_log_is_warned_of_and_without_its_manifest_refused(capfd):
    store("leveldb", {b"a": b"1"})
    os.remove(*Path("db").glob("*.log"))
    assert not list(open_database("db", "leveldb").scan())
    assert ".log is missing, so the LevelDB db may lack records" in capfd.readouterr().err
    os.remove(*Path("db").glob("MANIFEST-*"))
    with pytest.raises(FileError, match=r"MANIFEST-\d+ is missing"):
        open_database("db", "leveldb")


def reverse_key_order():
    """Makes it an LMDB for the package to read. Keys that are palindromes stay in order."""
    with Path("db/data.mdb").open("r+b") as file:
        for page in 0, 1:
            file.seek(page * os.sysconf("SC_PAGE_SIZE") + 92)
            file.write(b"\2")


LAYOUTS = pytest.mark.parametrize(
    "lay_out", [lambda: None, reverse_key_order], ids=["ours", "other"]
)


@LAYOUTS
def test_an_lmdb_may_lack_its_free_pages_but_no_others(lay_out):
    records = {bytes([number]): bytes([number]) * 12000 for number in range(40)}
    with lmdb.open("db", map_size=2**26) as env:
        for number in range(0, 40, 10):
            with env.begin(write=True) as writing:
                writing.cursor().putmulti(list(records.items())[number : number + 10])
                if number == 30:
                    writing.delete(records.popitem()[0])
        size, page = os.path.getsize("db/data.mdb"), env.stat()["psize"]
        assert size < (env.info()["last_pgno"] + 1) * page
    lay_out()
    assert dict(open_database("db", "lmdb").scan()) == records
    os.truncate("db/data.mdb", size - 3 * page)
    with pytest.raises(DataError, match="db is cut short"):
        open_database("db", "lmdb")


def test_an_lmdb_whose_root_is_beyond_any_file_is_refused():
    store("lmdb", {b"a": b"1"})
    with Path("db/data.mdb").open("r+b") as file:
        file.seek(os.sysconf("SC_PAGE_SIZE") + 128)  # The root's number, then the last page's.
        file.write((2**60).to_bytes(8, "little") * 2)
    with pytest.raises(DataError, match="db is cut short"):
        open_database("db", "lmdb")


def test_a_forked_child_reads_an_lmdb_of_another_layout():
    store("lmdb", {bytes([key]): b"" for key in range(256)})
    reverse_key_order()
    script = """
import os
from caffe_facade.data.db.databases import open_database
database = open_database("db", "lmdb")
if os.fork():
    print(os.wait()[1])
print(len(database.read(b"", 5000)[0]))
"""
    assert run_python("-c", script).stdout.split() == ["5000", "0", "5000"]


# Each commit frees all the pages of the one before, and the file grows.
REWRITER = """
import lmdb, sys
with lmdb.open("db", map_size=2**30) as env:
    for version in range(6):
        with env.begin(write=True) as writing:
            for key in range(100)[:: (-1) ** version]:
                writing.put(bytes([key]), bytes([key, version]) * int(sys.argv[1]))
"""


@LAYOUTS
@pytest.mark.parametrize("size", [500, 60000])
def test_a_scan_of_an_lmdb_outlasts_a_writer(lay_out, size):
    store("lmdb", {bytes([key]): bytes([key, 0]) * 900 for key in range(100)})
    lay_out()
    records = open_database("db", "lmdb").scan()
    found = [next(records)]
    subprocess.run([sys.executable, "-c", REWRITER, str(size)], check=True)
    found += records
    assert [key for key, _ in found] == [bytes([key]) for key in range(100)]
    assert all(value in ((key + b"\0") * 900, (key + b"\5") * size) for key, value in found)
    assert found[-1][1] == b"\x63\5" * size


@pytest.mark.parametrize("moment", range(1, 9))
def test_a_batch_of_an_lmdb_is_sound_whenever_a_writer_comes(moment, monkeypatch):
    def rewrite(version):
        with lmdb.open("db", map_size=2**26, sync=False) as env, env.begin(write=True) as writing:
            for key in range(100)[:: (-1) ** version]:
                writing.put(bytes([key]), bytes([key, version]) * 3000)

    def pread(*arguments, read=os.pread):
        if next(calls, None) == moment:
            for version in range(1, 5):
                rewrite(version)
        return read(*arguments)

    rewrite(0)
    database, calls = open_database("db", "lmdb"), iter(range(9))
    monkeypatch.setattr(os, "pread", pread)
    records, following = database.read(b"", 90)
    assert records == [(bytes([key]), bytes([key, 4]) * 3000) for key in range(90)]
    assert following == bytes([90])
