"""What each write does to a transaction's rows, and which rows to load for it beforehand."""
