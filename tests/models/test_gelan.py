"""The neck of the D-FINE baseline against that of transformers."""

import torch
from transformers import DFineConfig
from transformers.models.d_fine.modeling_d_fine import DFineHybridEncoder

from uavkernels.models.networks.layers.conv import fold_all
from uavkernels.models.networks.necks.gelan import GelanPyramid

from ..helpers import randomise


def their_layers_in_our_order(theirs):
    def block(own):
        layers = [own.conv1]
        for branch, leave in [(own.csp_rep1, own.conv2), (own.csp_rep2, own.conv3)]:
            layers += [branch.conv1, branch.bottlenecks, branch.conv2, leave]
        return [*layers, own.conv4]

    lateral, down = theirs.lateral_convs, theirs.downsample_convs
    middle, out3, out4, out5 = map(block, [*theirs.fpn_blocks, *theirs.pan_blocks])
    return [lateral[0], *middle, lateral[1], *out3, down[0], *out4, down[1], *out5]


@torch.no_grad()
def test_the_neck_gives_the_maps_of_transformers():
    config = DFineConfig(encoder_hidden_dim=16, encoder_layers=0, depth_mult=0.67)
    theirs = randomise(DFineHybridEncoder(config)).double().eval()
    ours = GelanPyramid(16, depth=2).double().eval()
    tensors = [
        t for layer in their_layers_in_our_order(theirs) for t in layer.state_dict().values()
    ]
    ours.load_state_dict(dict(zip(ours.state_dict(), tensors, strict=True)))
    maps = [torch.randn(2, 16, side, 2 * side, dtype=torch.float64) for side in (8, 4, 2)]
    expected = theirs(list(maps)).last_hidden_state
    torch.testing.assert_close(ours(maps), expected)
    fold_all(ours)
    torch.testing.assert_close(ours(maps), expected)
