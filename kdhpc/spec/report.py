"""The `report` section of a job file."""

from kdhpc.spec.base import Settings


class ReportSettings(Settings):
    """How arms are compared."""

    metric: str = "kl"
    """The held-out metric that decides which arm is best."""
    control: str | None = None
    """The arm that the others are measured against. By default, the first."""
