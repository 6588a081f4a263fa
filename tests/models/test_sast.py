"""SAST's network, targets, loss, decoding and scores."""

import numpy as np
import pytest
import shapely
import torch

from samerun.data.regions import Region
from samerun.models.sast import decoding, loss, merging, targets
from samerun.models.sast.network import SAST, Architecture, Maps
from samerun.tasks.detect import augment, samples, scores
from samerun.tasks.detect.config import Augmentation

SHAPE, SIZES = (256, 384), (4, 512)


def box(x, y, width, height, degrees=0):
    turned = shapely.affinity.rotate(shapely.box(x, y, x + width, y + height, ccw=False), degrees)
    return np.array(turned.exterior.coords, np.float32)[[0, 3, 2, 1]]


def iou(first, second):
    first, second = shapely.Polygon(first), shapely.Polygon(second)
    return first.intersection(second).area / first.union(second).area


def perfect(polygons):
    maps = targets.make(polygons, [False] * len(polygons), SHAPE, SIZES)
    return [maps.score, maps.border[:-1], maps.corners[:-1], maps.centre[:-1]]


def test_the_full_model_has_paddleocrs_size_and_names():
    with torch.device("meta"):
        model = SAST(Architecture())
    names = model.paddle_names()
    assert sum(parameter.numel() for parameter in model.parameters()) == 47_739_166
    assert len(set(names.values())) == sum("num_batches" not in name for name in model.state_dict())
    expected = {
        "backbone.conv1_1._conv.weight": "conv1_1_weights",
        "backbone.conv1_1._batch_norm.running_var": "bnv1_1_variance",
        "backbone.bb_4_0.short._conv.weight": "res6a_branch1_weights",
        "backbone.bb_2_5.conv2._batch_norm.bias": "bn4f_branch2c_offset",
        "neck.FPN_Up_Fusion.g1_conv.1.deconv.weight": "fpn_up_g1_2_weights",
        "neck.FPN_Down_Fusion.g2_conv.0.conv.weight": "fpn_down_fusion_1_weights",
        "neck.cross_attention.theta_conv.conv.weight": "f_theta_weights",
        "head.head1.score_conv.3.conv.weight": "f_score4_weights",
        "head.head2.tco_conv.3.bn.weight": "bn_f_tco4_scale",
    }
    assert {name: names[name] for name in expected} == expected


def test_attention_runs_along_rows_and_along_columns():
    torch.manual_seed(0)
    layer = SAST(Architecture(width=0.1, depths=(1,) * 5)).neck.cross_attention.eval()
    x = torch.randn(2, 16, 5, 7)
    theta, phi, g = layer.theta_conv(x), layer.phi_conv(x), layer.g_conv(x)
    rows = torch.einsum("nhij,nchj->nchi", (torch.einsum("nchi,nchj->nhij", theta, phi) / 4).softmax(-1), g)
    columns = torch.einsum("nwij,ncjw->nciw", (torch.einsum("nciw,ncjw->nwij", theta, phi) / 4).softmax(-1), g)
    both = [layer.fh_weight_conv(rows) + layer.fh_sc_conv(x), layer.fv_weight_conv(columns) + layer.fv_sc_conv(x)]
    torch.testing.assert_close(layer(x), layer.f_attn_conv(torch.cat(both, 1).relu()))


def test_the_targets_of_a_plain_box():
    made = targets.make([box(40, 40, 160, 48), box(240, 120, 80, 40)], [False, True], SHAPE, SIZES)
    rows, columns = made.score[0].nonzero()
    assert (rows.min(), rows.max(), columns.min(), columns.max()) == (14, 18, 12, 48)
    assert made.border[:, 15, 20] == pytest.approx([-5, 0, 7, 0, 2 / 12], abs=1e-5)
    assert made.corners[:, 15, 20] == pytest.approx([10, 5, -30, 5, -30, -7, 10, -7, 1 / 12])
    assert made.centre[:, 15, 20] == pytest.approx([-10, -1, 1 / 12])
    assert (made.mask[0, 35, 70], made.mask[0, 15, 20], made.score[0, 35, 70]) == pytest.approx((0.15, 1, 0))
    assert not targets.make([box(40, 40, 160, 48)], [False], SHAPE, (4, 47)).score.any()


def test_an_upright_box_counts_its_corners_from_the_second():
    made = targets.make([box(40, 40, 32, 128)], [False], SHAPE, SIZES)
    assert made.corners[:2, 26, 14].tolist() == [14 - 18, 26 - 10]


def test_the_loss_is_that_of_the_whole_batch_however_it_is_cut():
    torch.manual_seed(0)
    made = [targets.make([box(40, 40, 99, 30 * n, 9), box(99, 20, 80, 50)], [0, 1], SHAPE, SIZES) for n in (1, 2, 3)]
    wanted = torch.utils.data.default_collate([each._asdict() for each in made])
    maps = Maps(torch.rand(3, 1, 64, 96), *(3 * torch.randn(3, channels, 64, 96) for channels in (4, 8, 2)))
    text = wanted["score"] * wanted["mask"]
    expected = 1 - 2 * (maps.score * text).sum() / ((maps.score * wanted["mask"]).sum() + text.sum())
    for name, factor in (("border", 1), ("corners", 1.5), ("centre", 1.5)):
        error = (getattr(maps, name) - wanted[name][:, :-1]).abs()
        error = torch.where(error < 1, error**2 / 2, error - 0.5) * wanted[name][:, -1:] * text
        expected += factor * error.sum() / (error.shape[1] * text.sum())
    parts = (slice(1), slice(1, 3))
    rows = [loss.sums(Maps(*(m[at] for m in maps)), {name: t[at] for name, t in wanted.items()}) for at in parts]
    torch.testing.assert_close(loss.loss(torch.cat(rows)), expected)


def test_perfect_maps_decode_to_their_boxes_at_the_images_own_scale():
    boxes = [box(20, 30, 150, 32), box(178, 30, 90, 32), box(60, 140, 200, 40, 20), box(300, 150, 70, 24, -35)]
    found = decoding.decode(perfect(boxes), (128, 768), decoding.Decoding())
    assert len(found) == 4
    assert all(max(iou(text.points, each * (2, 0.5)) for text in found) > 0.8 for each in boxes)


@pytest.mark.parametrize("points", [7, 0])
def test_a_curved_text_keeps_its_curve(points):
    rays = np.stack([np.sin(angles := np.linspace(-0.9, 0.9, 7)), -np.cos(angles)], 1)
    arc = np.concatenate([rays * 180, rays[::-1] * 140]) + np.array([190, 220])
    (text,) = decoding.decode(perfect([arc]), SHAPE, decoding.Decoding(sample_pts_num=points))
    assert len(text.points) == 2 * (points or 4) and iou(text.points, arc) > (0.85 if points else 0.75)


def test_a_broken_models_maps_give_nothing_but_finite_outlines():
    maps = [np.random.default_rng(0).normal(0.5, 4, (n, 32, 32)).astype(np.float32) for n in (1, 4, 8, 2)]
    maps[1][:, ::3], maps[2][:, :, ::4], maps[3][:, 5] = np.nan, np.inf, 1e30
    found = decoding.decode(maps, (128, 128), decoding.Decoding())
    assert found and all(np.isfinite(text.points).all() for text in found)
    assert decoding.decode([maps[0], *(each * np.nan for each in maps[1:])], (128, 128), decoding.Decoding()) == []


def test_the_overlap_is_that_of_the_hulls():
    for first, second in np.random.default_rng(0).integers(0, 6, (500, 2, 4, 2)).astype(float):
        a, b = shapely.MultiPoint(first).convex_hull, shapely.MultiPoint(second).convex_hull
        expected = a.intersection(b).area / (a.union(b).area or 1)
        assert merging.overlap(first.tolist(), second.tolist()) == pytest.approx(expected, abs=1e-9)


def test_neighbours_merge_by_score_and_the_stronger_run_suppresses():
    quads = np.array([box(0, 0, 10, 4), box(1, 0, 10, 4), box(50, 0, 10, 4), box(2, 1, 10, 4)])
    kept = merging.merged(quads, np.array([0.6, 0.9, 0.7, 1.0]), 0.2)
    assert kept == pytest.approx(np.array([box(0.6, 0, 10, 4), box(50, 0, 10, 4)]))


def test_scores_match_one_to_one_and_excuse_ignored_regions():
    truths = [Region(box(0, y, 100, 20), ignored, None) for y, ignored in ((0, False), (50, False), (100, True))]
    twisted = box(0, 50, 100, 20)[[0, 1, 3, 2]]
    found = [box(0, 0, 100, 20), box(2, 0, 100, 20), box(0, 50, 50, 20), box(10, 105, 30, 10), twisted]
    assert scores.count(truths, found) == (1, 3, 2)
    pooled = scores.scores([scores.count(truths, found), scores.count([], found[:1]), scores.count(truths, [])])
    assert pooled == {"hmean": 0.25, "precision": 0.25, "recall": 0.25}
    assert list(scores.scores([], "recall").items())[0] == ("recall", 0)  # noqa: RUF015


def test_a_view_keeps_each_polygon_on_its_pixels_and_cuts_none():
    pixels, settings = np.zeros((300, 500, 3), np.uint8), Augmentation(size=128)
    polygons, rejections = [box(50, 40, 120, 40), box(300, 200, 150, 50)], 0
    pixels[40:80, 50:170, 0] = pixels[200:250, 300:450, 0] = 255
    for seed in range(40):
        rng = np.random.default_rng(seed)
        view, rejected = augment.draw(rng, pixels.shape, polygons, np.array([True, False]), settings)
        canvas, placed = augment.paint(rng, pixels, polygons, view, settings)
        rows, columns = (canvas[..., 0] - canvas[..., 1] > 1.5).nonzero()
        reach = shapely.MultiPolygon(list(map(shapely.Polygon, placed)))
        assert view.kept[0] and view.size.min() >= 64
        assert shapely.contains_xy(reach.buffer(3), columns, rows).all() and len(rows) > 0.7 * reach.area
        rejections += rejected
    assert rejections > 40


def test_a_strip_that_every_draw_rejects_is_taken_whole():
    arguments = (20, 900), [box(1, 1, 897, 18)], np.array([True]), Augmentation()
    view, rejected = augment.draw(np.random.default_rng(0), *arguments)
    assert (view.size.tolist(), rejected) == ([512, 11], 100)


def test_a_ratio_can_reach_every_image_and_none_twice_in_an_epoch():
    groups = samples.shares(list(range(10)), 0.3)
    assert len(groups) == 3 and [image for group in groups for image in group] == list(range(10))
    assert samples.shares([1, 2], 0) == []
