"""Running a simulator, and the record of its runs."""
