"""Reading the jobs of other runners as they are."""
