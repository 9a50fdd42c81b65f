"""A pod's part: learning the values that its ranks compute."""
