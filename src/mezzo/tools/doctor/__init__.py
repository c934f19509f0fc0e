"""The doctor: it runs code once, watches the numbers, and names the line where they go wrong."""

from mezzo.tools.doctor.examination import diagnose

__all__ = ["diagnose"]
