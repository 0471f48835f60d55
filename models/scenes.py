"""Composes small scenes of clothes, on which to train a detector or a segmenter.

Usage: python models/scenes.py FOLDER [--train 6000] [--test 500] [--side 80] [--seed 0]

A scene has one to three items from the sample of Fashion-MNIST that the demo uses. Training and
test scenes share no item. FOLDER gets these files, and the lists name files relative to it:

  images/NAME.png              the scene, in colour
  boxes/NAME.txt               "label xmin ymin xmax ymax" in pixels, for each item
  labels/NAME.png              each pixel's label: 0 for the background, or 1 to 10
  labelmap.prototxt            the labels' names
  {train,test}_boxes.txt       lines of "image annotation"
  {train,test}_labels.txt      lines of "image label-image"
"""

import argparse
import gzip
from importlib.resources import files
from pathlib import Path

import numpy as np
from PIL import Image

CLASSES = "background t-shirt trousers pullover dress coat sandal shirt sneaker bag ankle-boot"
ITEM_SIDES = 0.3, 0.55  # The least and the most, as shares of the scene's side.
MOST_OVERLAP = 0.05  # The share of a box that another may cover.
DARKEST = 16  # Fashion-MNIST has no masks, so a darker pixel is taken to be outside the item.


def read_items(part):
    """The images of the sample, and their labels from 1 to 10."""
    sample = files("caffe_facade.demo") / "fashion_mnist"
    images, labels = (
        np.frombuffer(gzip.decompress((sample / name).read_bytes()), np.uint8, offset=header)
        for name, header in ((f"{part}-images.idx.gz", 16), (f"{part}-labels.idx.gz", 8))
    )
    return images.reshape(-1, 28, 28), labels + 1


def resized(pixels, side):
    return np.array(Image.fromarray(pixels).resize((side, side), Image.Resampling.BILINEAR))


def background(side, random):
    """Soft patches of dull colours, with a little grain."""
    patches = resized(random.integers(10, 80, (5, 5, 3), np.uint8), side)
    return patches + random.integers(12, size=patches.shape, dtype=np.uint8)


def cut_out(image, side):
    """The item's pixels and its mask, at a new size and with no margin."""
    pixels = resized(image, side)
    rows, columns = np.nonzero(pixels >= DARKEST)
    pixels = pixels[rows.min() : rows.max() + 1, columns.min() : columns.max() + 1]
    return pixels, pixels >= DARKEST


def area(box):
    return np.maximum(box[2:] - box[:2], 0).prod()


def free_box(size, side, boxes, random):
    """Corners (xmin, ymin, xmax, ymax) for a (width, height), or None if no room is found."""
    for corner in random.integers(side - size + 1, size=(30, 2)):
        box = np.append(corner, corner + size)
        if all(
            area(np.append(np.maximum(box, other)[:2], np.minimum(box, other)[2:]))
            <= MOST_OVERLAP * min(area(box), area(other))
            for other in boxes
        ):
            return box
    return None


def compose(images, labels, side, random):
    """A scene, its label map, and the lines of its annotation."""
    scene, label_map = background(side, random), np.zeros((side, side), np.uint8)
    boxes, lines = [], []
    for item in random.integers(len(images), size=random.integers(1, 4)):
        pixels, mask = cut_out(images[item], round(side * random.uniform(*ITEM_SIDES)))
        box = free_box(np.array(mask.shape[::-1]), side, boxes, random)
        if box is not None:
            window = np.s_[box[1] : box[3], box[0] : box[2]]
            scene[window][mask] = pixels[mask, None]
            label_map[window][mask] = labels[item]
            boxes.append(box)
            lines.append(" ".join(map(str, [labels[item], *box])))
    return scene, label_map, lines


def write_lines(path, lines):
    path.write_text("".join(f"{line}\n" for line in lines), newline="\n")


def write_scenes(folder, part, count, side, random):
    images, labels = read_items(part)
    names = [f"{part}_{number:05}" for number in range(count)]
    for name in names:
        scene, label_map, lines = compose(images, labels, side, random)
        Image.fromarray(scene).save(folder / f"images/{name}.png", compress_level=1)
        Image.fromarray(label_map).save(folder / f"labels/{name}.png", compress_level=1)
        write_lines(folder / f"boxes/{name}.txt", lines)
    for kind, suffix in ("boxes", "txt"), ("labels", "png"):
        pairs = (f"images/{name}.png {kind}/{name}.{suffix}" for name in names)
        write_lines(folder / f"{part}_{kind}.txt", pairs)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--train", type=int, default=6000, help="how many training scenes")
    parser.add_argument("--test", type=int, default=500, help="how many test scenes")
    parser.add_argument("--side", type=int, default=80, help="a scene's height and width")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.side < 16:
        parser.error(f"--side is {options.side}, but must be at least 16.")
    for name in "images", "boxes", "labels":
        (options.folder / name).mkdir(parents=True, exist_ok=True)
    # Each part has its own stream, so the test scenes do not depend on --train.
    for number, (part, count) in enumerate({"train": options.train, "test": options.test}.items()):
        random = np.random.default_rng([options.seed, number])
        write_scenes(options.folder, part, count, options.side, random)
    items = (
        f'item {{ name: "{name}" label: {label} display_name: "{name}" }}'
        for label, name in enumerate(CLASSES.split())
    )
    write_lines(options.folder / "labelmap.prototxt", items)
    print(f"Wrote {options.train} training and {options.test} test scenes to {options.folder}.")


if __name__ == "__main__":
    main()
