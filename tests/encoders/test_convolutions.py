import copy

import pytest
import timm
import torch
from torch import nn

from histomark.encoders.convolutions import speed_up_convolutions
from histomark.encoders.winograd import SIDE, use_winograd
from histomark.segmenters.cell_network.finder import MPP, STRIDE_PX, NetworkFinder
from histomark.training.devices import pick_precision, threads_for
from histomark.training.loop import seeded


@pytest.fixture(autouse=True)
def _inference():
    with seeded(0), torch.no_grad():
        yield


def quick(layer):
    network = nn.Sequential(copy.deepcopy(layer))
    use_winograd(network)
    return network


@pytest.mark.parametrize("shape", [(1, 1, 1), (3, 7, 7), (2, 5, 22), (1, 61, 48)])
@pytest.mark.parametrize("bias", [True, False])
def test_it_equals_the_plain_convolution(shape, bias):
    layer, pictures = (
        nn.Conv2d(67, 21, 3, padding=1, bias=bias),
        torch.randn(shape[0], 67, *shape[1:]),
    )
    network = quick(layer)
    assert not isinstance(network[0], nn.Conv2d)
    expected = layer.double()(pictures.double()).float()
    torch.testing.assert_close(network(pictures), expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize(
    "other",
    [{"stride": 2}, {"dilation": 2}, {"groups": 2}, {"padding": 0}, {"padding_mode": "reflect"}],
)
def test_other_convolutions_are_left_alone(other):
    assert type(quick(nn.Conv2d(64, 64, 3, **{"padding": 1} | other))[0]) is nn.Conv2d


def test_the_last_bit_depends_on_no_cut_batch_or_thread():
    network, pictures = quick(nn.Conv2d(128, 128, 3, padding=1)), torch.randn(3, 128, 44, 52)
    with threads_for(0):
        whole = network(pictures)
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        part = network(pictures[1:2, :, 2 * SIDE :, SIDE:])
    finally:
        torch.set_num_threads(before)
    assert torch.equal(part[0, :, SIDE:, SIDE:], whole[1, :, 3 * SIDE :, 2 * SIDE :])
    assert NetworkFinder(mpp=MPP).grid_px % (SIDE * STRIDE_PX) == 0


@pytest.mark.parametrize("name", ["resnet18", "resnet26d", "vgg11"])
def test_a_network_keeps_its_features_and_its_number_format(name):
    network, tiles = timm.create_model(name, num_classes=0), torch.randn(4, 3, 72, 72)
    network.forward_features(tiles)  # which moves the batch statistics off their start
    expected = network.eval().forward_features(tiles)
    speed_up_convolutions(network)
    assert (network.forward_features(tiles) - expected).abs().max() < 1e-4 * expected.abs().max()
    assert pick_precision(network, torch.device("cpu")) == torch.float32
