"""Write synthetic images of three shapes, in several sizes, to one directory for each shape."""

import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw


def draw_image(rng: random.Random, shape: str) -> Image.Image:
    size = rng.randrange(40, 80)
    image = Image.new("RGB", (size, size), tuple(rng.randrange(60) for _ in "rgb"))
    colour, canvas = tuple(rng.randrange(150, 256) for _ in "rgb"), ImageDraw.Draw(image)
    left, top = rng.randrange(size // 3), rng.randrange(size // 3)
    box = (left, top, left + 2 * size // 3, top + 2 * size // 3)
    if shape == "disc":
        canvas.ellipse(box, colour)
    elif shape == "frame":
        canvas.rectangle(box, outline=colour, width=size // 12)
    else:
        canvas.line(box, colour, width=size // 12)
    return image


if __name__ == "__main__":
    rng = random.Random(0)
    for shape in ("disc", "frame", "stroke"):
        directory = Path(sys.argv[1], shape)
        directory.mkdir(parents=True, exist_ok=True)
        for index in range(200):
            draw_image(rng, shape).save(directory / f"{index}.jpg")
