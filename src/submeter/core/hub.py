"""Environment variables for the Hugging Face Hub client."""

from collections.abc import Mapping

MAX_TIMEOUT_S = 3600
_TIMEOUT_VARIABLES = ("HF_HUB_ETAG_TIMEOUT", "HF_HUB_DOWNLOAD_TIMEOUT")


def clamp_hub_timeouts(environment: Mapping[str, str]) -> dict[str, str]:
    """Returns a replacement for each Hub timeout variable in `environment` that exceeds `MAX_TIMEOUT_S`.

    huggingface_hub reads them on import and passes them to poll(), which raises OverflowError above 2**31 ms.
    """
    return {
        name: str(MAX_TIMEOUT_S)
        for name in _TIMEOUT_VARIABLES
        if (value := environment.get(name, "").strip()).isdecimal() and int(value) > MAX_TIMEOUT_S
    }
