"""Recipes, plans, the data order, the batch stream and the ledger."""
