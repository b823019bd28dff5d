"""What a run saw: its folder, its ledger, the audit and traces."""
