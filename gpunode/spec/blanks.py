"""Keys that may not be left blank, since their default would drop a guard in silence.

Any other key without a value counts as not written. A key that only one cloud has is in its
model's `NEVER_BLANK`.
"""

from collections.abc import Mapping

# Each key, in whichever section it stands, and a value to show in its refusal.
_MONEY = {
    "limits": "{idle: 30m} or false",
    "idle": "30m",
    "max_uptime": "8h",
    "hours_per_day": "10",
    "usd_per_month": "200",
    "scale": "{}",
    "then": "park",
    "enforced_by": "node",
    "resume": "manual",
    "state": "parked",
    "max_usd_per_hour": "1.50",
    "spot": "true",
}
_DATA = {
    "count": "2",
    "volume": "{size_gb: 200}",
    "keep": "true",
    "if_taken": "fail",
    "models_dir": "/data/models",
}
_ACCESS = {
    "allow_from": "[203.0.113.7]",
    "clients": "[ada, ci]",
    "router": "{}",
    "mutual_tls": "true",
    "firewall": "{ports: [8080]}",
    "ports": "[8080]",
    "sudo": "false",
    "mode": None,
    "sha256": None,
    "minisign_key": None,
    "trust": None,
    "ca_certificate": None,
    "ca_key": None,
}
_GUARDS = _MONEY | _DATA | _ACCESS


def refusal(key: str, more: Mapping[str, str]) -> str | None:
    """Says why `key` may not be blank, if so. `more` has the guards of the key's own section."""
    guards = {**_GUARDS, **more}
    if key not in guards:
        return None
    example = f", such as {guards[key]}" if guards[key] else ""
    return f"is blank; write a value{example}, or remove the line"
