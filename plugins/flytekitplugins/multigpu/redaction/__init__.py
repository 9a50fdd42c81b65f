"""Keeps secrets out of the text that is stored: errors, reports and events. The pod's log is left as it is."""

from .redactor import current_redactor as current_redactor
from .redactor import remember as remember
