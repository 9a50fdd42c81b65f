"""What ranks have imported, how an import is observed, and what a warm server holds."""
