"""How a source's tokens become rows: one class for each value of `data.packing`."""
