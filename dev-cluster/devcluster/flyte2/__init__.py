"""What Flyte 2 does otherwise than Flyte 1. Only this package needs flyteidl2."""
