"""The report, as a pod's agent sees to it. Nothing here can fail a job."""

from .service import Reporting as Reporting
