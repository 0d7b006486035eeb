"""Blur faces and licence plates: python examples/blur.py street.jpg blurred.jpg

The models miss some, small and distant ones above all. Look at the result before you publish it.
"""

import argparse
from pathlib import Path

from PIL import ImageFilter

from virreq_sdk import Knowledge, Recognizer

# The other parts are named so that a face or a plate has rivals, and does not claim the whole person or car.
KNOWLEDGE = Knowledge(things="person[face, hair, clothes], car[licence plate, wheel, window, car body]")
PRIVATE = ["person/face", "car/licence plate"]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("image", type=Path)
parser.add_argument("out", type=Path)
arguments = parser.parse_args()
if arguments.out.exists():
    parser.error(f"{arguments.out} exists: name a new file")

scene = Recognizer.load().parse(arguments.image, KNOWLEDGE)
picture = scene.crop().convert("RGB")  # upright, and without the camera's tags, which may tell where it was taken
for path in PRIVATE:
    for part in scene.find(path):
        # The whole box is blurred, since a face's mask may leave out its eyes.
        patch = picture.crop(part.box)
        picture.paste(patch.filter(ImageFilter.GaussianBlur(max(4, min(patch.size) / 5))), part.box)
        print(f"blurred a {part.label} at {tuple(part.box)}")
picture.save(arguments.out)
