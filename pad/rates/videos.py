"""The rule that gives a video one score, for `pad predict` and for rates by video."""

from typing import Any

from pad.labels import DEFECTS

# These frames show something that is neither scored nor known to be empty, so they count as rejected.
SUSPECT_REFUSALS = ("not_a_face", "polarization", "colour", *DEFECTS)
_FRAMES_PER_OUTLIER = 10
_PLENTY_OF_FRAMES = 25  # in a video of any length


def compute_deciding_rank(scored_count: Any, suspect_count: Any) -> Any:
    """The index of a video's score among its frames' ascending scores. If it is negative, the video is refused.

    A tenth of the frames may be rejected or suspect. A mean would let confident real frames carry the frames of an
    attack, and a minimum would reject a real video for one blurred frame. The counts are integers or arrays.
    """
    return (scored_count + suspect_count) // _FRAMES_PER_OUTLIER - suspect_count


def has_enough_frames(scored: Any, frames: Any) -> Any:
    """Whether a video's mean is evidence. A pulsed camera lights one frame in two or three."""
    return (4 * scored >= frames) | (scored >= _PLENTY_OF_FRAMES)
