"""Compare SAST's targets and decoding with PaddleOCR's, in value and in time. Prints Markdown.

The wheel comes from `pip download --no-deps paddleocr==2.10.0`. Exits with 1 if they disagree, if ours are slower, or
if decoding perfect targets scores under 0.98.
"""

import argparse
import importlib
import sys
import tempfile
import time
import types
import zipfile
from pathlib import Path

import numpy
import shapely
import torch

from samerun.data import images, labelled_images, regions
from samerun.models.sast import decoding, targets
from samerun.tasks import detect
from samerun.tasks.detect import augment, scores
from samerun.tasks.detect.config import Augmentation
from samerun.tasks.detect.detector import resized_shape

TEXT_SIZES, LONG_SIDE, CANVAS = (4, 512), 1536, 512
TARGET, TOLERANCE, LEAST_AGREEMENT = 0.98, 1e-2, 0.99
CURVED = {"sample_pts_num": 6, "expand_scale": 1.2, "shrink_ratio_of_width": 0.2}


def import_from(wheel, folder):
    """Without the packages' own `__init__`, which import all of PaddleOCR's dependencies."""
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder, [name for name in archive.namelist() if "sast_" in name or "aware_nms" in name])
    for name, path in (("their_data", "data/imaug"), ("their_decoding", "postprocess")):
        sys.modules[name] = types.ModuleType(name)
        sys.modules[name].__path__ = [str(Path(folder, "paddleocr/ppocr", path))]
    process = importlib.import_module("their_data.sast_process").SASTProcessTrain
    return (
        process(min_text_size=TEXT_SIZES[0], max_text_size=TEXT_SIZES[1]),
        importlib.import_module("their_decoding.sast_postprocess").SASTPostProcess,
    )


def timed(function, cases):
    began = time.process_time()
    results = [function(*case) for case in cases]
    return results, 1000 * (time.process_time() - began) / len(cases)


def labelled(path):
    return labelled_images.check(regions.LabelReader(None).read(path)).images


def crops(pages):
    """Each image's polygons as training would place them."""
    rng, settings = numpy.random.default_rng(0), Augmentation(size=CANVAS)
    for page in pages:
        pixels, ignored = images.read(page.path), numpy.array([region.ignored for region in page.regions])
        polygons = [region.points.clip(0, (pixels.shape[1] - 1, pixels.shape[0] - 1)) for region in page.regions]
        view, _ = augment.draw(rng, pixels.shape, polygons, ~ignored, settings)
        yield numpy.array(augment.paint(rng, pixels, polygons, view, settings)[1], numpy.float32), ignored[view.kept]


def arcs(count):
    """Curved texts of 14 points, as in Total-Text."""
    rng = numpy.random.default_rng(0)
    for _ in range(count):
        radius, height, angles = rng.uniform(90, 200), rng.uniform(16, 50), numpy.linspace(-1, 1, 7)
        angles = angles * rng.uniform(0.4, 1) + rng.uniform(-0.5, 0.5)
        rays = numpy.stack([numpy.sin(angles), -numpy.cos(angles)], 1)
        outline = numpy.concatenate([rays * radius, rays[::-1] * (radius - height)]) + CANVAS / 2
        yield outline[None].astype(numpy.float32), numpy.array([False])


def compare_targets(name, process, cases):
    def theirs(polygons, ignored):
        score, border, mask = process.generate_tcl_label((CANVAS, CANVAS), polygons, ignored, 0.25)
        offsets = (border, *process.generate_tvo_and_tco((CANVAS, CANVAS), polygons, ignored))
        return numpy.concatenate([score[None], mask[None], *(each.transpose(2, 0, 1) for each in offsets)])

    ours, our_time = timed(lambda *case: numpy.concatenate(targets.make(*case, (CANVAS, CANVAS), TEXT_SIZES)), cases)
    wanted, their_time = timed(theirs, cases)
    ours, wanted = numpy.array(ours), numpy.array(wanted)
    blank = numpy.concatenate(targets.make([], [], (CANVAS, CANVAS), TEXT_SIZES))
    marked = ((ours != blank) | (wanted != blank)).any(1).sum()
    equal = marked - (abs(ours - wanted) > TOLERANCE).any(1).sum()
    return row(f"targets, {name}", f"{equal:,} of {marked:,} pixels", equal / marked, our_time, their_time)


def row(name, agreement, share, ours, theirs):
    print(f"| {name} | {agreement} | {ours:.1f} | {theirs:.1f} | {theirs / ours:.1f} |", flush=True)
    return share >= LEAST_AGREEMENT and ours <= theirs


def perfect(polygons, ignored, shape, resized):
    factor = numpy.array(resized[::-1]) / shape[::-1]
    maps = targets.make([polygon * factor for polygon in polygons], ignored, resized, TEXT_SIZES)
    return [maps.score, maps.border[:-1], maps.corners[:-1], maps.centre[:-1]], shape


def perfect_pages(pages):
    for page in pages:
        shape = images.probe(page.path).shape
        polygons, ignored = [region.points for region in page.regions], [region.ignored for region in page.regions]
        yield perfect(polygons, ignored, shape, resized_shape(shape, LONG_SIDE))


def predicted(run, pages):
    detector, outputs = detect.load(run), []
    detector.model.register_forward_hook(lambda _, __, maps: outputs.append([each[0].numpy() for each in maps]))
    for page in pages:
        detector.find(pixels := images.read(page.path))
        yield outputs.pop(), pixels.shape[:2]


def twins(ours, theirs, least_overlap):
    ours, theirs = ([shapely.Polygon(points).buffer(0) for points in each] for each in (ours, theirs))
    return sum(any(a.intersection(b).area >= least_overlap * a.union(b).area for b in theirs) for a in ours)


def compare_decoding(name, post_process, cases, settings, least_overlap):
    """Returns whether it passed, and the outlines of both."""

    def theirs(maps, shape):
        outputs = dict(zip(("f_score", "f_border", "f_tvo", "f_tco"), (each[None] for each in maps), strict=True))
        ratios = [4 * side / whole for side, whole in zip(maps[0].shape[1:], shape, strict=True)]
        return list(post_process(**settings)(outputs, [(*shape, *ratios)])[0]["points"])

    ours, our_time = timed(
        lambda *case: [t.points for t in decoding.decode(*case, decoding.Decoding(**settings))], cases
    )
    wanted, their_time = timed(theirs, cases)
    equal = sum(twins(a, b, least_overlap) for a, b in zip(ours, wanted, strict=True))
    total = sum(max(len(a), len(b)) for a, b in zip(ours, wanted, strict=True))
    agreement = f"{equal:,} of {total:,} polygons, at IoU {least_overlap}"
    return row(f"decoding, {name}", agreement, equal / total, our_time, their_time), (ours, wanted)


def hmeans(pages, both):
    counts = ([scores.count(page.regions, found) for page, found in zip(pages, each, strict=True)] for each in both)
    return [scores.scores(each)["hmean"] for each in counts]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wheel", type=Path, required=True)
    parser.add_argument("--data", type=Path, required=True, metavar="FOLDER", help="the folder that holds icdar2015")
    parser.add_argument("--model", type=Path, nargs=2, metavar=("RUN", "LABELS"), help="also decode a model's own maps")
    options = parser.parse_args()
    torch.set_num_threads(1)
    train, test = (labelled(options.data / f"icdar2015/{part}_icdar2015_label.txt") for part in ("train", "test"))
    with tempfile.TemporaryDirectory() as folder:
        process, post_process = import_from(options.wheel, folder)
    print("| Step | Agreement | samerun, ms | PaddleOCR, ms | Times as fast |\n" + "|---" * 5 + "|")
    passed = [compare_targets("ICDAR", process, list(crops(train))), compare_targets("curved", process, list(arcs(50)))]
    square = (CANVAS, CANVAS)
    curved = [perfect(*case, square, square) for case in arcs(50)]
    passed.append(compare_decoding("perfect curved", post_process, curved, CURVED, 0.9)[0])
    good, both = compare_decoding("perfect ICDAR", post_process, list(perfect_pages(test)), {}, 0.95)
    results = {"perfect targets": hmeans(test, both)}
    if options.model:
        pages = labelled(options.model[1])
        agrees, both = compare_decoding("a model's", post_process, list(predicted(options.model[0], pages)), {}, 0.9)
        good, results["the model's maps"] = good and agrees, hmeans(pages, both)
    for name, (ours, theirs) in results.items():
        print(f"\nhmean from {name}: {ours:.4f}; with PaddleOCR's decoding, {theirs:.4f}")
    return int(not (all(passed) and good and results["perfect targets"][0] >= TARGET))


if __name__ == "__main__":
    sys.exit(main())
