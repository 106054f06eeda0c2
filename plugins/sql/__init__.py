"""Everything that the SQLite and PostgreSQL stores share.

A commit loads the rows that its writes name, applies the writes to them in memory and in order,
and stores the difference with a few set-based statements. `session` holds all that a database
has to supply.
"""
