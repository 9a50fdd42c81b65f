"""The pod's part in hang detection: progress, evidence of work, and stacks."""

from .service import Watching as Watching
