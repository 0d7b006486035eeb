"""Parse the frames of a camera or a video: python examples/camera.py 0 --things "person[face], cup" """

import argparse
import sys
import time
from collections.abc import Iterator
from itertools import islice

import cv2

from virreq_sdk import Knowledge, Recognizer, VirreqError
from virreq_sdk.arrays import Array


def read_frames(source: str) -> Iterator[Array]:
    capture = cv2.VideoCapture(int(source) if source.isdigit() else source)
    try:
        while (frame := capture.read()[1]) is not None:
            yield frame
    finally:
        capture.release()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("source", help="a camera's number, or a video file")
    parser.add_argument("--things", default="person[face]")
    parser.add_argument("--stuff")
    parser.add_argument("--bundle")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--frames", type=int, help="stop after this many")
    arguments = parser.parse_args()

    knowledge = Knowledge(arguments.things, arguments.stuff)
    first = next(read_frames(arguments.source), None)
    if first is None:
        sys.exit(f"OpenCV reads no frame from {arguments.source}: name a camera's number or a video file")
    recognizer = Recognizer.load(arguments.bundle, arguments.device)
    print(f"Warming up on {recognizer.device}", file=sys.stderr)
    recognizer.warmup((first.shape[1], first.shape[0]), knowledge)

    # The source is opened anew, since a camera has queued stale frames meanwhile.
    for number, frame in enumerate(islice(read_frames(arguments.source), arguments.frames)):
        start = time.perf_counter()
        # Closing a scene hands its features' memory to the next frame. Its tree stays.
        with recognizer.parse(frame, knowledge, channels="bgr") as scene:
            found = [f"{'/'.join(node.path)} {tuple(node.box)}" for node in scene.walk() if node.kind == "instance"]
        print(f"frame {number}, {1000 * (time.perf_counter() - start):.0f} ms: {', '.join(found) or 'nothing'}")


if __name__ == "__main__":
    try:
        main()
    except VirreqError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        pass
