"""Label photographs and write them as COCO: python examples/label_dataset.py photos/ dataset/ --things "cat, cup"

The trees are saved beside the photographs. Correct the doubtful ones in `virreq serve`, save them over the old ones,
and run this again with a new folder: corrected trees are kept, and finished ones are not parsed twice.
"""

import argparse
from pathlib import Path

from virreq_sdk import Knowledge, Recognizer
from virreq_sdk.formats.readers import open_dataset
from virreq_sdk.formats.writers import write_dataset

DOUBTFUL = 0.5

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", type=Path)
parser.add_argument("dataset", type=Path, help="a new folder")
parser.add_argument("--things", required=True)
parser.add_argument("--stuff")
arguments = parser.parse_args()

knowledge = Knowledge(arguments.things, arguments.stuff)
for outcome in Recognizer.load().parse_many(arguments.photos, knowledge, out=arguments.photos):
    if outcome.status != "kept" and (outcome.findings.lowest_score or 0) < DOUBTFUL:
        print(f"look at {outcome.name}: {outcome.message or outcome.findings}")

written = write_dataset(open_dataset(arguments.photos, format="trees", split="all"), "coco", arguments.dataset)
print(f"wrote {written.masks} masks on {written.images} images to {arguments.dataset}")
