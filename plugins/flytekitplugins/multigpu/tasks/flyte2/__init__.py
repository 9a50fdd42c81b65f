"""The configs as Flyte 2's `plugin_config`: serialization, local runs and images."""

import flyte  # noqa: F401  # Its import registers the configs, which needs the modules here whole.
