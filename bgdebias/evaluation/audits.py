"""The format of `audit.json`: its version, its verdicts and its reader. docs/reference.md describes the fields."""

import json
from pathlib import Path
from typing import Any

from ..errors import InputError
from ..utils.files import StrPath, read_text

FORMAT_VERSION = 2

# The stored values of `verdict`.
VERDICT_TOO_FEW = "too few to judge"
VERDICT_INCONCLUSIVE = "inconclusive"
VERDICT_WATCHES_ACTOR = "watches the actor"
VERDICT_LEANS_ON_SCENE = "leans on the scene"
VERDICT_FOLLOWS_SCENE = "follows the scene"


def read_audit(path: StrPath) -> dict[str, Any]:
    """Read an `audit.json` of any format, and upgrade its contents in memory. The file is never changed.

    Format 1 stored a different statistic under `reliance`. Such an audit is returned as inconclusive, with
    `reliance=None` and its original results under `format_1`.

    Raises:
        InputError: The file is not an audit, or has a newer format.
    """
    try:
        audit = json.loads(read_text(Path(path)))
        version = int(audit["format_version"])
        if version == 1:
            _upgrade_from_format_1(audit)
    except (json.JSONDecodeError, KeyError, TypeError) as error:
        raise InputError(f"{path} is not the audit.json of an audit: {error!r}") from error
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has format {version}; the newest supported is {FORMAT_VERSION}. Upgrade bgdebias.")
    return audit


# Format 1: the audits of release 0.1.0.
def _upgrade_from_format_1(audit: dict[str, Any]) -> None:
    for metrics in (audit, *audit["classes"]):
        probes = metrics["probes"]
        original = {key: metrics[key] for key in ("verdict", "reliance", "stays")}
        metrics["format_1"] = dict(original, probes={name: probes[name] for name in ("blend", "swap", "control")})
        unmeasured_keys = ("reliance", "p_value", "stays", "stays_by_chance", "contrasted_accuracy")
        metrics.update(dict.fromkeys(unmeasured_keys), verdict=VERDICT_INCONCLUSIVE)
        probes.update(
            blend=dict(probes["blend"], follows_scene=None),
            swap=dict(accuracy=None, same_answer=None, follows_scene=None),
            control=dict(follows_scene=None),
            scuba=dict(accuracy=None, same_answer=None),
            scufo=dict(accuracy=None, same_answer=None),
        )
    audit["by_camera"]["cameras"] = []
    unrecorded_keys = ("model", "checkpoint", "digest", "seed", "scenes", "uncut", "cut_by", "published")
    audit.update(dict.fromkeys(unrecorded_keys), format_version=FORMAT_VERSION, unknown_classes=[])
