"""What a set of features means, so that features made in different ways are never mixed."""

from typing import Any, Literal

from histomark.recipes.section import Section
from histomark.recipes.settings import EncoderSettings
from histomark.recipes.tiles import TileSettings


class FeatureSpec(Section):
    """How features were made. Other tools' files state less: the rest is None."""

    tool: Literal["histomark", "trident", "stamp", "unknown"]
    width: int
    encoder: str | None = None
    revision: str | None = None
    pooling: Literal["cls", "mean", "cls+mean"] | None = None
    input_px: int | None = None
    colours: tuple[tuple[float, ...], tuple[float, ...]] | None = None
    int8: bool = False
    """The floating-point formats agree closely enough to be mixed, and int8 does not."""
    tiles: TileSettings | None = None
    tiling: str | None = None
    """Another tool's tile size, in that tool's terms."""
    regions: bool = False

    def differences(self, other: "FeatureSpec") -> list[str]:
        """Each way in which `other` differs, as "key: its value, not ours"."""
        if self.tool != other.tool:
            return [f"made by: {other.tool}, not {self.tool}"]
        ours, theirs = self._meaning(), other._meaning()
        if self.revision and self.revision == other.revision:
            del ours["encoder"]  # the same weights under another name or in another folder
        return [f"{k}: {theirs.get(k)}, not {v}" for k, v in ours.items() if theirs.get(k) != v]

    def encoder_settings(self, weights: str | None = None) -> EncoderSettings:
        """The settings that load the same encoder again."""
        return EncoderSettings(
            name=self.encoder,
            weights=weights,
            pooling=self.pooling,
            precision="int8" if self.int8 else "auto",
            input_px=self.input_px,
        )

    def _meaning(self) -> dict[str, Any]:
        tiles = self.tiles.model_dump() if self.tiles else {}
        return self.model_dump(exclude={"tiles"}) | {f"tiles.{k}": v for k, v in tiles.items()}
