"""The format, the protocol in the blob store, and the rules for what makes a checkpoint."""
