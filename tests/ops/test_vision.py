import pytest
import torch
from torch import nn
from torchvision.ops import DeformConv2d, batched_nms, deform_conv2d, nms, roi_align

import etwgpu


def boxes(count, side=40):
    corners = torch.rand(count, 2) * side
    return torch.cat([corners, corners + torch.rand(count, 2) * 12], 1)


@pytest.mark.parametrize("threshold", [0.0, 0.3, 0.5])
def test_nms_keeps_eagers_boxes_in_eagers_order(threshold, check):
    # Whole coordinates make overlaps of just the threshold, and boxes of no area. Scores repeat.
    runs = [(boxes(n).round(), torch.rand(n).round(decimals=2)) for n in (1, 256, 257, 1500)]
    model = lambda found, scores: nms(found, scores, threshold)
    check(model, boxes(9), torch.rand(9), dynamic=[[0], [0]], runs=runs, exact=True)


def test_batched_nms_keeps_classes_apart_at_any_count(check):
    def call(count):
        return boxes(count), torch.randperm(count) / count, torch.randint(3, (count,))

    model = lambda found, scores, labels: batched_nms(found, scores, labels, 0.4)
    check(model, *call(20), dynamic=[[0]] * 3, runs=[call(2), call(1100)], exact=True)


@pytest.mark.parametrize(("ratio", "aligned"), [(-1, False), (-1, True), (2, False), (3, True)])
def test_roi_align(ratio, aligned, check):
    def call(count, height):
        rois = torch.cat([torch.randint(2, (count, 1)), boxes(count, 30) * 1.5 - 8], 1)
        # One far larger than the picture, one empty, and one whose bins are whole pixels.
        rois[:3, 1:] = torch.tensor([[-900, -700, 500, 800], [5, 5, 5, 5], [2, 4, 14, 22]])
        return torch.randn(2, 3, height, 17), rois

    model = lambda x, rois: roi_align(x, rois, (3, 2), 0.5, ratio, aligned)
    check(model, *call(4, 13), dynamic=[[2], [0]], runs=[call(30, 20)])


def test_a_roi_of_a_picture_that_is_not_there_is_an_error(load_on_gpu):
    x, rois = torch.randn(2, 1, 5, 5), torch.tensor([[1.0, 0, 0, 3, 3]])
    program = load_on_gpu(lambda x, rois: roi_align(x, rois, 2), x, rois)
    with pytest.raises(etwgpu.InputError, match="index 2 is out of range"):
        program(x, rois + 1)


def test_deformable_convolution(check):
    plain = DeformConv2d(4, 6, (3, 2), stride=(2, 1), padding=(1, 0), dilation=(1, 2), groups=2)

    def model(x, offset, mask, weight):
        return plain(x, offset), deform_conv2d(x, offset, weight, None, (2, 1), (1, 0), (1, 2), mask)

    def call(batch):
        sizes = ((batch, 4, 9, 8), (batch, 24, 5, 6), (batch, 12, 5, 6), (5, 4, 3, 2))
        return tuple(torch.randn(size) * 2 for size in sizes)

    check(model, *call(2), dynamic=[[0], [0], [0], []], runs=[call(3)])


class Head(nn.Module):
    """Proposals above a score, their features, and the best boxes of each class."""

    def __init__(self):
        super().__init__()
        self.classify = nn.Linear(3 * 4, 5)

    def forward(self, features, proposals, objectness):
        likely = objectness > 0.5
        proposals = proposals[likely]
        proposals = proposals[nms(proposals, objectness[likely], 0.7)[:50]]
        pooled = roi_align(features, [proposals], 2, 0.25, 2, True)
        scores, labels = self.classify(pooled.flatten(1)).softmax(1).max(1)
        kept = batched_nms(proposals, scores, labels, 0.3)
        return proposals[kept], scores[kept], labels[kept]


def test_a_detectors_head_finds_many_boxes_one_or_none(check):
    def call(likely):
        objectness = torch.randperm(200) / 500
        objectness[:likely] += 0.55
        return torch.randn(1, 3, 14, 14), boxes(200), objectness

    check(Head(), *call(30), runs=[call(150), call(1), call(0)])
