"""Where the features are put together: one list for the agent, and one for a rank."""
