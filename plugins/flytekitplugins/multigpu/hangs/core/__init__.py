"""Hang detection: what pods report, what follows from it, and how that is put into words."""

from .watch import HangWatch as HangWatch
