"""The whole network, from an image to its four maps."""

from __future__ import annotations

from typing import Annotated, NamedTuple

import torch
from pydantic import BaseModel, ConfigDict, Field
from torch import Tensor, nn

from samerun.models.sast.backbone import Backbone
from samerun.models.sast.neck import Neck
from samerun.models.sast.units import Unit, narrowed, unit

COARSEST = 64
"""The last stage's stride. An image's sides are multiples of it."""

_Depth = Annotated[int, Field(ge=1, le=26, strict=True)]


class Architecture(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    width: Annotated[float, Field(gt=0, le=4)] = 1
    """The factor on every layer's channels."""
    depths: tuple[_Depth, _Depth, _Depth, _Depth, _Depth] = (3, 4, 6, 3, 3)
    """The blocks of each stage."""
    attention: bool = True


class Maps(NamedTuple):
    """Each is (images, channels, rows, columns), at a quarter of the image's size and in its own pixels."""

    score: Tensor
    """The probability that the pixel lies in the centre band of some text."""
    border: Tensor
    """(dy, dx) to the top edge, and to the bottom edge."""
    corners: Tensor
    """The pixel minus each of four corners, as (x, y). PaddleOCR's tvo."""
    centre: Tensor
    """The pixel minus the centre, as (x, y). PaddleOCR's tco."""


def _heads(inputs: int, width: float, **outputs: int) -> nn.Module:
    thin, wide = narrowed(64, width), narrowed(128, width)
    return nn.ModuleDict(
        {
            f"{name}_conv": nn.Sequential(
                unit(f"f_{name}1", inputs, thin, 1, relu=True),
                unit(f"f_{name}2", thin, thin, 3, relu=True),
                unit(f"f_{name}3", thin, wide, 1, relu=True),
                unit(f"f_{name}4", wide, channels, 3),
            )
            for name, channels in outputs.items()
        }
    )


class SAST(nn.Module):
    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        width = architecture.width
        self.backbone = Backbone(width, architecture.depths)
        self.neck = Neck(self.backbone.channels, width, attention=architecture.attention)
        size = self.neck.channels
        pairs = {"head1": _heads(size, width, score=1, border=4), "head2": _heads(size, width, tvo=8, tco=2)}
        self.head = nn.ModuleDict(pairs)

    def forward(self, images: Tensor) -> Maps:
        features = self.neck(self.backbone(images.contiguous(memory_format=torch.channels_last)))
        score, *offsets = (head(features).float() for pair in self.head.values() for head in pair.values())
        return Maps(score.sigmoid(), *offsets)

    def paddle_names(self) -> dict[str, str]:
        """Paddle's internal name for each tensor, under which PaddleOCR keeps its optimizer state."""
        units = ((path, module) for path, module in self.named_modules() if isinstance(module, Unit))
        return {f"{path}.{name}": theirs for path, each in units for name, theirs in each.internal_names.items()}
