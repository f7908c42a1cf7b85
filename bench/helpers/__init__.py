"""What the parts share: servers, clocks, tables, inputs and peers."""
