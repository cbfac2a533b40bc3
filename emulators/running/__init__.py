"""Running a simulator, and keeping the record of its runs."""
