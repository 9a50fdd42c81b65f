"""What a task asks for and what the platform supplies. Imports only the standard library."""
