"""How many tokens an image of a given size becomes, by the settings of the model's image processor."""

import contextlib
import json
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

ImageTokens = Callable[[int, int], int]
"""From a width and a height. The few tokens that frame the image are included."""


def load_image_tokens(location: str) -> ImageTokens | None:
    """None for a model that takes no images, or whose processor is not known. Blocks."""
    # No failure to read or understand them matters: each image is then guessed by the item.
    with contextlib.suppress(Exception):
        outer = _read(location, "processor_config.json")
        return image_tokens_for(
            outer | outer.get("image_processor", {}) | _read(location, "preprocessor_config.json")
        )
    return None


def image_tokens_for(settings: dict[str, Any]) -> ImageTokens | None:
    size = settings.get("size") or {}
    tokens: ImageTokens
    match str(settings.get("image_processor_type")).partition("ImageProcessor")[0]:
        case "Qwen2VL" | "Qwen2_5_VL":
            side = settings["patch_size"] * settings["merge_size"]
            least = settings.get("min_pixels") or size["shortest_edge"]
            tokens = partial(_by_area, side, least, settings.get("max_pixels") or size["longest_edge"])
        case "Pixtral":
            patch = settings["patch_size"]
            side = (patch["width"] if isinstance(patch, dict) else patch) * settings.get(
                "spatial_merge_size", 1
            )
            tokens = partial(_by_rows, side, size["longest_edge"])
        case "Idefics3" | "SmolVLM":
            tile = settings["max_image_size"]["longest_edge"]
            longest = size["longest_edge"] if settings.get("do_image_splitting", True) else tile
            tokens = partial(_by_tiles, tile, longest, settings["image_seq_len"])
        case "Gemma3" if not settings.get("do_pan_and_scan"):
            tokens = partial(_fixed, settings["image_seq_length"])
        case _:
            return None
    return tokens if tokens(640, 480) > 0 else None  # Senseless settings fail here, and not in a request.


def _by_area(side: int, least_pixels: int, most_pixels: int, width: int, height: int) -> int:
    """A token for each square, once the area has been scaled into its range."""
    columns, rows = round(width / side), round(height / side)
    if columns * rows * side**2 > most_pixels:
        shrink = math.sqrt(width * height / most_pixels)
        columns, rows = (max(1, math.floor(length / shrink / side)) for length in (width, height))
    elif columns * rows * side**2 < least_pixels:
        grow = math.sqrt(least_pixels / (width * height))
        columns, rows = (math.ceil(length * grow / side) for length in (width, height))
    return columns * rows + 2


def _by_rows(side: int, longest: int, width: int, height: int) -> int:
    """A token for each square and one to end each row, once the longer edge is within its limit."""
    shrink = max(1, max(width, height) / longest)
    columns, rows = (max(1, math.ceil(math.floor(length / shrink) / side)) for length in (width, height))
    return (columns + 1) * rows


def _by_tiles(tile: int, longest: int, tile_tokens: int, width: int, height: int) -> int:
    """Scaled so that the longer edge is `longest`, and shown both in labelled tiles and whole."""
    columns, rows = (
        max(1, math.ceil(length * longest // max(width, height) / tile)) for length in (width, height)
    )
    tiles = columns * rows if columns * rows > 1 else 0
    return (tiles + 1) * (tile_tokens + 2) + (rows if tiles else 0) + 1


def _fixed(tokens: int, width: int, height: int) -> int:
    return tokens + 4


def _read(location: str, name: str) -> dict[str, Any]:
    from huggingface_hub import hf_hub_download, try_to_load_from_cache
    from huggingface_hub.errors import EntryNotFoundError

    folder = Path(location).expanduser()
    with contextlib.suppress(FileNotFoundError, EntryNotFoundError):
        if folder.is_dir():
            return dict(json.loads((folder / name).read_bytes()))
        cached = try_to_load_from_cache(location, name)
        if isinstance(path := hf_hub_download(location, name) if cached is None else cached, str):
            return dict(json.loads(Path(path).read_bytes()))
    return {}
