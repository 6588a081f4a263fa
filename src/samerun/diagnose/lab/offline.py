"""The environment variables that keep a rerun from publishing. Python clients are stopped by `probe/uploads`."""

from __future__ import annotations

from collections.abc import Mapping

_REMOTE_ADDRESSES = ("https://", "http://", "ssh://", "git://", "git@")
# A remote helper in the sense of gitremote-helpers(7). It reports every push as done, and sends nothing.
_DISCARD_PUSHES = """!discard() {
    while read -r command argument; do
        case "$command" in
            capabilities) echo push; echo ;;
            list) echo ;;
            push) echo "ok ${argument#*:}"; pushing=yes ;;
            "") [ -n "$pushing" ] || return 0; pushing=; echo ;;
        esac
    done
}; discard"""


def _git_settings(environment: Mapping[str, str]) -> dict[str, str]:
    """They follow those that the user has set in the same way."""
    settings = [("alias.remote-samerun", _DISCARD_PUSHES)]
    settings += [("url.samerun::.pushInsteadOf", start) for start in _REMOTE_ADDRESSES]
    first = int(environment.get("GIT_CONFIG_COUNT") or 0)
    found = {"GIT_CONFIG_COUNT": str(first + len(settings)), "GIT_LFS_SKIP_PUSH": "1"}
    for number, (key, value) in enumerate(settings, first):
        found |= {f"GIT_CONFIG_KEY_{number}": key, f"GIT_CONFIG_VALUE_{number}": value}
    return found


def variables(environment: Mapping[str, str]) -> dict[str, str]:
    """What to add to the user's environment."""
    modes = {name: "offline" for name in ("WANDB_MODE", "SWANLAB_MODE") if environment.get(name) != "disabled"}
    return modes | _git_settings(environment)
