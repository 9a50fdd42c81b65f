"""The decisions of a job. Events and the time go in, actions come out, and nothing here does I/O."""
