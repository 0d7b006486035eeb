"""Check that each product has all its parts: python examples/inspect_parts.py line/ "motorcycle[wheel, seat, engine]"

The status is 1 if a product or a part is missing from any photograph.
"""

import argparse
import sys

from virreq_sdk import Knowledge, Recognizer

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("photos", help="a file, a folder or a glob")
parser.add_argument("product", help="the product, with its parts in brackets")
arguments = parser.parse_args()

knowledge = Knowledge(things=arguments.product)
rejected = False
for outcome in Recognizer.load().parse_many(arguments.photos, knowledge):
    found = outcome.findings
    absent = [(thing.label.name,) for thing in knowledge.things if (thing.label.name,) not in found.counts]
    faults = outcome.message or ", ".join(f"no {'/'.join(path)}" for path in [*absent, *found.missing])
    print(f"{outcome.name}: {f'REJECT, {faults}' if faults else 'pass'}")
    rejected |= bool(faults)
sys.exit(int(rejected))
