"""Running a script in a rank as a launcher would: `run_script` and `run_module`."""
