"""`convert_imageset FOLDER DB`."""

import os
import shutil
from collections import Counter
from pathlib import Path

import pytest
from PIL import Image

from tests.cli.test_data_commands import datums, run
from tests.support import data_layer, make_net


def save(*paths, size=(6, 4), mode="RGB", color=None):
    for path in map(Path, paths):
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new(mode, size, color).save(path)


def labels_in(database):
    """By each image's path, in the database's order."""
    return {key.partition("_")[2]: datum.label for key, datum in datums(database).items()}


def names_in(path="labels.txt"):
    return Path(path).read_text("utf-8").splitlines()


@pytest.fixture
def pets():
    for name, count, red in ("dog", 10, 200), ("cat", 20, 100), ("emu", 2, 50):
        save(*(f"pets/{name}/{number}.png" for number in range(count)), color=(red, 0, 0))


def test_classes_are_numbered_by_name_and_a_net_reads_them(pets):
    os.mkdir("out")
    assert run("convert_imageset pets out/db") == 0
    assert names_in("out/labels.txt") == ["cat", "dog", "emu"]
    batch = make_net(data_layer("out/db", 32)).forward()
    pairs = Counter(zip(batch["label"], batch["data"][:, 2, 0, 0], strict=True))
    assert pairs == {(0, 100): 20, (1, 200): 10, (2, 50): 2}


def test_the_order_is_mixed_and_depends_only_on_the_seed(pets):
    shutil.copytree("pets", "copy")
    for line in "pets a", "copy/ b -shuffle", "pets -seed 1 c", "pets d -noshuffle":
        assert run(f"convert_imageset {line}") == 0
    a, b, c, d = (list(labels_in(name)) for name in "abcd")
    assert a == b != c and d == sorted(a)
    assert {path[:3] for path in a[:16]} >= {"cat", "dog"} <= {path[:3] for path in a[16:]}


def test_each_class_is_split(pets, capfd):
    save("pets/fox/only.png")
    assert run("convert_imageset pets db -test_fraction 0.2 -test_db test") == 0
    train, test = labels_in("db"), labels_in("test")
    assert Counter(train.values()) == {0: 16, 1: 8, 2: 1, 3: 1}
    assert Counter(test.values()) == {0: 4, 1: 2, 2: 1}
    assert not train.keys() & test.keys()
    assert "test has no image of the class 'fox'" in capfd.readouterr().err


def test_a_folder_as_people_really_keep_it(capfd):
    wanted = {"big cat/A 1.JPG": 0, "big cat/2019/may/b.jpeg": 0, "e\u0301mu/鳥.PNG": 1}
    save(*(f"pets/{path}" for path in wanted), "pets/stray.png", "pets/.cache/a.png")
    save("pets/__MACOSX/big cat/a.png", "pets/big cat/@eaDir/small.jpg")
    save("pets/big cat/grey.png", mode="L")
    save("pets/big cat/clear.png", mode="RGBA")
    for name in "._A 1.JPG", ".DS_Store", "Thumbs.db", "c.HEIC", "broken.jpg":
        Path("pets/big cat", name).write_text("no image")
    os.mkdir("pets/empty")
    os.symlink("..", "pets/big cat/loop")
    assert run("convert_imageset pets db") == 0
    assert labels_in("db") == wanted | {"big cat/grey.png": 0, "big cat/clear.png": 0}
    assert names_in() == ["big cat", "\xe9mu"]
    assert {datum.channels for datum in datums("db").values()} == {3}
    log = capfd.readouterr().err
    assert all(f"{name}' is left out" in log for name in ("stray.png", "c.HEIC", "empty"))
    assert "Left out 1 of 6" in log
    assert not any(word in log for word in ("Thumbs", "MACOSX", "._A", "more.", "batch"))


@pytest.mark.parametrize(
    ("flags", "differences"),
    [("", ["size"]), ("-encoded", ["size", "channels"]), ("-resize_height 2 -resize_width 2", [])],
)
def test_images_that_will_not_make_a_batch_get_a_warning(pets, flags, differences, capfd):
    save("pets/cat/odd.png", size=(5, 5), mode="L")
    assert run(f"convert_imageset pets db {flags}") == 0
    log = capfd.readouterr().err
    assert [what for what in ("size", "channels") if f"differ in {what}" in log] == differences


def test_a_second_folder_keeps_the_numbers_of_the_first(pets, capfd):
    save("val/emu/a.png", "val/dog/a.png")
    assert run("convert_imageset pets db") == run("convert_imageset val second") == 0
    assert labels_in("second") == {"dog/a.png": 1, "emu/a.png": 2}
    assert "second has no image of the class 'cat'" in capfd.readouterr().err
    Path("own").write_bytes(saved := "emu \r\ncat\r\ndog\r\n\r\n".encode("utf-8-sig"))
    assert run("convert_imageset val third -labels own") == 0
    assert labels_in("third") == {"dog/a.png": 2, "emu/a.png": 0}
    assert Path("own").read_bytes() == saved


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("pets db -test_fraction 0.2", "Give both"),
        ("pets db -test_db test -test_fraction 20", "between 0 and 1"),
        ("pets db -test_db ./db -test_fraction 0.2", "a name of their own"),
        ("pets db -test_db splits -test_fraction 0.2", "splits: it exists"),
        ("pets db -labels nowhere/names", "Cannot write nowhere/names"),
        ("pets db -labels short", "lacks 'dog'. Did you mean 'dogs'?"),
        ("pets db -labels gap", "gap:2: the line is empty"),
        ("pets db -labels twice", "'cat' on several lines"),
        ("pets db -check_size -test_db test -test_fraction 0.2", "its shape is"),
        ("pets short", "an argument seems to be missing"),
        ("pets/ short db -seed 0", "-seed is for a folder"),
        ("pets/cat db", "no folders with images"),
        ("absent db", "Cannot list the folder absent"),
        ("splits db", "train has only folders"),
        ("splits/train db -test_db test -test_fraction 0.5", "No class has two images"),
        ("twins db", "two folders for the class 'a'"),
    ],
)
def test_a_failure_names_its_cause_and_writes_nothing(pets, line, cause, capfd):
    save("pets/cat/odd.png", "splits/train/a/a.png", "splits/val/a/a.png", size=(5, 5))
    save("twins/a/a.png", "twins/a /a.png")
    lists = {"short": "cat dogs", "gap": "cat  dog emu", "twice": "cat dog emu cat"}
    for name, words in lists.items():
        Path(name).write_text(words.replace(" ", "\n"))
    before = set(os.listdir())
    assert run(f"convert_imageset {line}") == 1
    assert cause in capfd.readouterr().err
    assert set(os.listdir()) == before


def test_a_flag_may_still_stand_between_a_list_and_its_database(pets):
    Path("list").write_text("dog/0.png 7\ncat/0.png 3\n")
    assert run("convert_imageset pets/ list -gray db") == 0
    assert list(labels_in("db").items()) == [("dog/0.png", 7), ("cat/0.png", 3)]
    assert not os.path.exists("labels.txt")
