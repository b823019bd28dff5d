"""The units of work that make a corpus, with their parts and receipts."""
