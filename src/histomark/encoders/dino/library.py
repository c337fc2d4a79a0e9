"""The parts of DINO that come from lightly. Importing this module needs the `pretrain` extra."""

from histomark.errors import missing_extra
from histomark.training.compiler import compiler_deferred

try:
    with compiler_deferred():
        from lightly.loss import DINOLoss, KoLeoLoss
        from lightly.models.modules import DINOProjectionHead
        from lightly.transforms import DINOTransform
        from lightly.utils.scheduler import cosine_schedule
except ImportError:
    raise missing_extra("Pretraining", "pretrain") from None

__all__ = ["DINOLoss", "DINOProjectionHead", "DINOTransform", "KoLeoLoss", "cosine_schedule"]
