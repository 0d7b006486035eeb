"""Redraws regions along the outlines of class-agnostic segments: each segment votes for what it mostly holds."""

import cv2
import numpy as np

from virreq_sdk.arrays import Floats
from virreq_sdk.models.formula import SHARE_TO_LOGIT, softmax
from virreq_sdk.partition import Scores

PURITY = 4  # a segment's say falls with this power of the share that its winner has of it
USUAL_SIZE = 0.08  # of the image
OWN_SAY = 0.25  # a cell's own scores, beside 1 for a pure segment of the usual size


def vote(scores: Scores, segments: Floats) -> Scores:
    """`segments` are (n, rows, columns) soft masks over the scores' window."""
    rows, columns = segments.shape[1:]
    maps = np.stack([cv2.resize(each, (columns, rows)) for each in np.asarray(scores.maps)])
    shares, masks = softmax(maps, axis=0).reshape(len(maps), -1), segments.reshape(len(segments), rows * columns)
    sizes = masks.mean(axis=1)
    votes = masks @ shares.T / (sizes[:, None] * rows * columns)
    says = votes.max(axis=1) ** PURITY * (USUAL_SIZE / sizes) ** 0.3  # a small segment knows its place better
    voted = ((votes.T * says) @ masks + OWN_SAY * shares) / (says @ masks + OWN_SAY)
    return Scores(SHARE_TO_LOGIT * voted.reshape(maps.shape), scores.labels, scores.window)
