"""Real programs write seeded tables to files, and query must give the tables back."""
