"""What a user writes: the recipe's tables, their checks and their defaults."""
