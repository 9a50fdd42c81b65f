"""Saving and resuming Lightning's `fit`, under the name `lightning` or `pytorch_lightning`."""
