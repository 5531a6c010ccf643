"""Parse text: lines into cells, and cells into numbers and timestamps."""
