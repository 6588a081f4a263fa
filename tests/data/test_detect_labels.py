"""Label files and images as people bring them."""

import json

import numpy as np
import pytest
from PIL import Image

from samerun.data import images, labelled_images, regions
from samerun.errors import DataError

BOX = [[10, 10], [60, 10], [60, 30], [10, 30]]


def line(name, *polygons, text="字"):
    return f"{name}\t{json.dumps([{'transcription': text, 'points': p} for p in polygons], ensure_ascii=False)}"


def read(path, root=None):
    return labelled_images.check(regions.LabelReader(root).read(path))


@pytest.fixture
def folder(tmp_path):
    (folder := tmp_path / "数据" / "图 片").mkdir(parents=True)
    noise = np.random.default_rng(0).integers(0, 255, (40, 80, 3), np.uint8)
    Image.fromarray(noise).save(folder / "招牌.jpg")
    return folder.parent


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        (line("图 片/招牌.jpg", BOX), "utf-8-sig"),
        (line("图 片\\招牌.jpg", BOX, text="欢迎光临我们的商店") + "\r\n\r\n", "gb18030"),
        (line("图 片/招牌.jpg", BOX).replace("\t", "    "), "utf-16"),
        (line("图 片/招牌.jpg", [*BOX, BOX[0]]) + "\t\n", "utf-8"),
        (line("图 片/招牌.jpg", BOX) + "\tchecked\n", "utf-8"),
        (line("图 片/招牌.jpg", BOX).replace('"', '""').replace("\t", ',"') + '",\n,,\n', "utf-8"),
    ],
)
def test_label_files_in_their_variants(folder, text, encoding):
    (folder / "gt_train.txt").write_bytes(text.encode(encoding))
    found = read(folder / "gt_train.txt")
    assert (found.faults, found.remarks) == ([], [])
    assert [region.points.tolist() for region in found.images[0].regions] == [BOX]


def test_labels_may_lie_among_the_images_as_ppocrlabel_leaves_them(folder):
    (folder / "图 片" / "Label.txt").write_text(line("图 片/招牌.jpg", BOX, text="*"), "utf-8")
    assert read(folder / "图 片" / "Label.txt").images[0].regions[0].ignored


def test_icdar_files(folder):
    lines = ["\ufeff10,10,60,10,60,30,10,30,1,000", "10,10,60,10,60,30,10,30,###", '10, 10, 60, 30, "Exit"']
    (folder / "gt_招牌.txt").write_text("\r\n".join([*lines, "10,10,60,10,60,30,10,30,Latin,###"]), "utf-8")
    (found,) = read(folder, folder / "图 片").images
    assert [(region.points.tolist(), region.ignored) for region in found.regions] == [(BOX, n % 2) for n in range(4)]
    assert "no image 招牌.*" in str(read(folder).faults[0])
    (folder / "gt_招牌.txt").write_text("")
    assert read(folder, folder / "图 片").images[0].regions == ()
    (folder / "gt_招牌.txt").write_text(f"{lines[1]}\n10,10,60,10,60,30,10,cut")
    assert "gt_招牌.txt, line 2" in str(read(folder, folder / "图 片").faults[0])


@pytest.mark.parametrize(
    "text",
    [
        "10,10,60,10,60,30,10,30,0800 123 456 789",
        "10,10,60,10,60,30,10,30,1,000,000,000",
        "10\t10\t60\t10\t60\t30\t10\t30\t1 2 3 4 go",
        '"10","10","60","10","60","30","10","30","2015"\n,,,,,,,,',
        '10 10 60 30 "2015"',
    ],
)
def test_numbers_in_an_icdar_text_are_no_coordinates(folder, text):
    (folder / "gt_招牌.txt").write_text(text)
    assert [region.points.tolist() for region in read(folder, folder / "图 片").images[0].regions] == [BOX]


def test_beyond_twenty_faults_the_lines_are_still_named(folder):
    names = ["图 片/招牌.jpg" if number in (24, 26) else "gone.jpg" for number in range(1, 31)]
    (folder / "labels.txt").write_text("\n".join(line(name, BOX) for name in names), "utf-8")
    said = labelled_images.listed(read(folder / "labels.txt").faults)
    assert said.endswith(f"and 8 more, in {folder / 'labels.txt'}, lines 21-23, 25, 27-30")
    (folder / "labels.txt").write_text("\n")
    with pytest.raises(DataError, match="is empty"):
        read(folder / "labels.txt")


def test_each_bad_line_is_named_with_its_cause(folder):
    good = "图 片/招牌.jpg"
    (folder / "cut.jpg").write_bytes((folder / good).read_bytes()[:-900])
    (folder / "text.jpg").write_text("no image")
    causes = {
        line("gone.jpg", BOX): "does not exist",
        line("cut.jpg", BOX): "cannot be read",
        line("text.jpg", BOX): "not an image",
        line(good, BOX)[:-3]: "broken JSON",
        line(good, BOX) * 2: "more follows the list",
        line(good, BOX).replace('"', "'"): "double quotes",
        line(good, BOX, [1, 2, 3, 4]): "polygon 2 has the points",
        f"{good}\t[3]": "polygon 1 is not an object",
        f"{good}\t" + "[" * 100_000: "broken JSON",
        good: "not followed by a tab",
    }
    (folder / "labels.txt").write_text("\n".join([line(good, BOX), *causes]), "utf-8")
    found = read(folder / "labels.txt")
    assert len(found.images) == 1
    for number, (fault, cause) in enumerate(zip(found.faults, causes.values(), strict=True), 2):
        assert str(fault.place).endswith(f"labels.txt, line {number}") and cause in fault.cause


def test_degenerate_polygons_are_left_out_and_anticlockwise_ones_reversed(folder):
    remarks = {
        "no area": [[1, 1], [5, 5], [9, 9], [20, 20]],
        "it has no area": [],
        "edges cross": [BOX[0], BOX[1], BOX[3], BOX[2]],
        "not a finite": [[float("nan"), 1], *BOX[1:]],
        "outside the image, which is 80 wide": [[x + 500, y] for x, y in BOX],
        "anticlockwise": [BOX[0], *BOX[:0:-1]],
    }
    (folder / "labels.txt").write_text(line("图 片/招牌.jpg", *remarks.values()), "utf-8")
    found = read(folder / "labels.txt")
    assert [region.points.tolist() for region in found.images[0].regions] == [BOX]
    for number, (remark, cause) in enumerate(zip(found.remarks, remarks, strict=True), 1):
        assert str(remark.place).endswith(f"line 1, polygon {number}") and cause in remark.cause


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif"])
def test_an_image_is_turned_as_its_exif_says(tmp_path, name):
    upright = np.zeros((64, 32, 3), np.uint8)
    upright[:16, :16] = 255
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(upright)).save(tmp_path / name, exif=exif)
    assert images.probe(tmp_path / name).shape == (64, 32)
    assert abs(images.read(tmp_path / name) - upright.astype(int)).mean() < 5
    assert images.read(tmp_path / name, exif=False).shape[:2] == images.probe(tmp_path / name, exif=False).shape


def test_grey_deep_palette_and_transparent_images_keep_their_text(tmp_path):
    grey = np.full((8, 8), 255, np.uint8)
    grey[2:4] = 0
    plain = Image.fromarray(grey)
    kinds = {
        "grey.png": plain,
        "deep.png": Image.fromarray(grey.astype(np.uint16) * 100),
        "palette.gif": plain.convert("P"),
        "print.tif": plain.convert("CMYK"),
        "black on nothing.png": Image.fromarray(np.dstack([np.zeros((8, 8, 3), np.uint8), 255 - grey])),
        "white on nothing.png": Image.fromarray(np.dstack([np.full((8, 8), 255, np.uint8), grey])),
    }
    for name, image in kinds.items():
        image.save(tmp_path / name)
        assert np.array_equal(images.read(tmp_path / name), np.dstack([grey] * 3)), name
    with pytest.raises(DataError, match="is not a file"):
        images.read(tmp_path)
