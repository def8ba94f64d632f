"""What a run shows and writes: progress, the text of a red item, JUnit properties and reports."""
