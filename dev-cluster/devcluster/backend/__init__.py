"""What FlytePropeller and the training operator do: jobs, attempts, retries and workflows."""
