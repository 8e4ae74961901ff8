"""What the released code built, where its weights and runs do not say so themselves."""

from collections.abc import Mapping
from typing import Any


def implied_by_backbone(stored: Mapping[str, Any]) -> dict[str, Any]:
    """Return the `fine_maps` of a stored config that predates that option."""
    if stored.get("family") != "autouavformer":
        return {}
    return {"fine_maps": str(stored.get("backbone")).startswith(("dla", "tresnet"))}
