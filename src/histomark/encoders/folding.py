"""Spare a residual network its batch normalisation, which after training is only a rescaling."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval


def fold_norms(network: nn.Module) -> None:
    """In one of timm's ResNets, merge each normalisation into the convolution before it."""
    if type(network).__module__ != "timm.models.resnet":
        return
    for owner in [*network.eval().modules()]:
        for (first, layer), (second, norm) in pairwise([*owner.named_children()]):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(owner, first, fuse_conv_bn_eval(layer, norm))
                setattr(owner, second, nn.Identity())
