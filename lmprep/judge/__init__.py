"""What the data did to a model: comparisons, the search for a mixture, and exposure."""
