"""The records of returned files, and the rules for merging pods' files. No I/O with the store."""
