"""What the page of an explanation shows."""

import json
from typing import Any

from causaltraj.core.errors import warn
from causaltraj.core.text import visible
from causaltraj.reporting.drawing.pictures import data_url, frame_file
from causaltraj.verbs.explain.explanation import Explanation
from causaltraj.verbs.explain.margins import MAX_MARGIN

MAX_FRAMES = 1200


def explanation_page(explanation: Explanation) -> dict[str, Any]:
    table = explanation.to_frame()
    for name in ("action", "best_action"):
        table[name] = table[name].astype(str).fillna("").map(explanation.action_name).map(visible)
    table["observation"] = table["observation"].map(visible)
    try:
        frames = list(explanation.film())
    except Exception as error:  # The numbers are worth having without pictures.
        warn(f"The page has no frames, since rendering failed: {error!r}")
        frames = []
    # In a long episode, every measured step keeps its frame, and some of the others.
    kept = {*range(0, len(frames), len(frames) // MAX_FRAMES + 1), len(frames) - 1}
    kept |= set(table["step"][table["effect"].notna()][:MAX_FRAMES])
    return {
        "title": explanation.episode["env"],
        "seed": explanation.episode_seed,
        "notes": explanation.notes,
        "level": explanation.provenance.options.get("level", 0.95),
        "data": {
            "steps": json.loads(table.to_json(orient="records")),
            "lost": explanation.lost_step,
            "mostMargin": MAX_MARGIN,
            "frames": [
                data_url(frame_file(f)) if n in kept else None for n, f in enumerate(frames)
            ],
        },
    }
