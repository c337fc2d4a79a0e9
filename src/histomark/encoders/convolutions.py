"""Make a trained convolutional network quicker, with the same results."""

from itertools import pairwise

from torch import nn
from torch.nn.utils.fusion import fuse_conv_bn_eval

from histomark.encoders.winograd import use_winograd

# These are known to call their layers in order, and never to read the weights themselves.
_FAMILIES = ("timm.models.resnet", "timm.models.vgg")


def speed_up_convolutions(network: nn.Module) -> None:
    """Prepare one of timm's ResNets or VGGs for inference in float32, on its present device.

    After training, batch normalisation is only a rescaling, which joins the convolution before it.
    """
    if type(network).__module__ not in _FAMILIES:
        return
    for owner in [*network.eval().modules()]:
        for (first, layer), (second, norm) in pairwise([*owner.named_children()]):
            if type(layer) is nn.Conv2d and type(norm) is nn.BatchNorm2d:
                setattr(owner, first, fuse_conv_bn_eval(layer, norm))
                setattr(owner, second, nn.Identity())
    use_winograd(network)
