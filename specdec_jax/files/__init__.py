"""Reading and writing rows, locks, versioned records, and where a command may write."""
