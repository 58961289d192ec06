"""Dropout after the norm of each convolution block, under the same state-dict keys as without."""

from collections import OrderedDict

from dynamic_network_architectures.building_blocks.simple_conv_blocks import ConvDropoutNormReLU
from torch import nn

from nnunet_unc.errors import UserError


def add_dropout(network: nn.Module, rate: float, kind: str) -> None:
    """Add dropout to a network in place. `kind` is "element" or "channel", and `rate` the share that is dropped.

    nnU-Net's own `dropout_op` sits before the norm and renumbers the layers after it, which a named layer does not.
    The projections on the shortcuts of residual blocks get none. Nor does the output, which is no such block.
    """
    blocks = [
        block
        for name, block in network.named_modules()
        if isinstance(block, ConvDropoutNormReLU) and "skip" not in name.split(".")
    ]
    if not blocks:
        raise UserError(f"dropout needs nnU-Net's plain or residual U-Net, not {type(network).__name__}.")
    for block in blocks:
        channel_dropout = nn.Dropout3d if isinstance(block.conv, nn.Conv3d) else nn.Dropout2d
        follows = type(getattr(block, "norm", block.conv))
        layers: OrderedDict[str, nn.Module] = OrderedDict()
        for name, layer in block.all_modules.named_children():
            if name != "dropout":
                layers[name] = layer
            if isinstance(layer, follows):
                layers["dropout"] = nn.Dropout(rate) if kind == "element" else channel_dropout(rate)
        block.all_modules = nn.Sequential(layers)
