"""Run Transformers' image processors on blank images, and print their tokens, without those that frame them.

It runs in vLLM's environment. Its argument is JSON: a list of processors' settings, and a list of sizes.
"""

import json
import sys

import transformers
from PIL import Image


def tokens(settings, size):
    kind = settings["image_processor_type"].removesuffix("Fast")
    made = getattr(transformers, kind).from_dict(settings)([Image.new("RGB", size)], return_tensors="pt")
    if "image_grid_thw" in made:
        return int(made["image_grid_thw"].prod()) // settings["merge_size"] ** 2
    if "image_sizes" in made:
        rows, columns = (int(length) // settings["patch_size"] for length in made["image_sizes"][0])
        return rows * (columns + 1)
    return made["pixel_values"].shape[1] * settings["image_seq_len"]


if __name__ == "__main__":
    processors, sizes = json.loads(sys.argv[1])
    print(json.dumps([[tokens(settings, size) for size in sizes] for settings in processors]))
